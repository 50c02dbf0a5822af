"""What the step table says: where the time went, and how ranks differ."""
