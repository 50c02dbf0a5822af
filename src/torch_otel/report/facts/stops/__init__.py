"""Where each rank of a stopped job stands, and whom it waits for."""
