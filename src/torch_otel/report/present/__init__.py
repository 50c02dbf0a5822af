"""Shows a report as JSON (`summary`), in a terminal (`terminal`) or as a page (`page`)."""
