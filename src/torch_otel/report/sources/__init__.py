"""Reads a folder, a file or Jaeger into one `Run`. Start at `sources.load`."""
