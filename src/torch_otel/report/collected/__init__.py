"""What the engine holds of one attempt: its step table, and a bounded part of its spans."""
