"""Times the compute stream with events, and puts those times on the host's clock."""
