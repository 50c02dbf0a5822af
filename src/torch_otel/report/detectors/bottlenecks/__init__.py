"""Finds what slows a whole job, with no rank at fault."""
