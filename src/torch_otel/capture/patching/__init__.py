"""Puts our hooks around the job's functions, so that the job can't tell."""
