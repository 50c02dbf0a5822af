"""What the report raises when its input is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import msgspec

from torch_otel.model.public import public


@public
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
    msgspec.DecodeError,
)
"""What Python raises when valid JSON has another shape or type than we expect."""


@contextlib.contextmanager
def naming_wrong_types(run_id: str) -> Iterator[None]:
    """Attributes that hold JSON are only parsed as the run is analysed."""
    try:
        yield
    except MALFORMED as error:
        raise InputError(f"run {run_id}: an attribute has the wrong type: {error!r}") from None
