"""Follows collectives from issue to completion, and knows their groups."""
