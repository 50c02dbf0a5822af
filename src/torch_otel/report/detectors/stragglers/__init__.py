"""Finds the ranks that others wait for."""
