"""Finds where a training loop's steps begin and end, and numbers them."""
