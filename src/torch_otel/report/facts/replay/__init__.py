"""Runs traced steps again with changed durations, to put a price on each delay."""
