"""Measurements. docs/performance.md has the methods and the current figures."""
