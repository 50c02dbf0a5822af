"""Keeps secrets out of the text that leaves the process."""
