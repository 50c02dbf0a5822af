"""How a job is laid out over groups, stages and hosts."""
