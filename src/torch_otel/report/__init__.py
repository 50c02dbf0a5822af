"""Reads OTLP data and says what happened. It shares only the names with the rest of torch-otel."""
