"""Tells of findings while a job runs, for `run` and `serve` alike.

tracker      decides when a finding opens and closes
publishing   exports that as spans, log events and gauges
hook         runs the user's command
"""
