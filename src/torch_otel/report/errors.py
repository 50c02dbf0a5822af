"""What the report raises when its input is wrong."""

from __future__ import annotations


class InputError(Exception):
    """Says what is wrong with the source, and where. The command prints it and exits with 2."""


MALFORMED = (
    AttributeError,
    TypeError,
    ValueError,
    KeyError,
    IndexError,
    OverflowError,
    RecursionError,
)
"""What Python raises when valid JSON has another shape or type than we expect."""
