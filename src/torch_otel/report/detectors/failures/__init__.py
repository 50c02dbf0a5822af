"""Finds why a job stopped: a crash, a mismatch or a hang."""
