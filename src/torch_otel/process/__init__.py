"""What runs on our thread: it turns records into one timeline, totals and spans."""
