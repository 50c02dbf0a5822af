"""Exporters and SDK set-up, for when the user brings none."""
