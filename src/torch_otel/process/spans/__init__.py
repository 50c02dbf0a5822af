"""Chooses the steps to trace, and writes their spans."""
