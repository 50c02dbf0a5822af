"""Reads TorchRec's objects one attribute at a time, so that a missing field costs only itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_otel.model.records import Attributes
from torch_otel.probe import (
    warn_once,
)

TIERS = ("hbm", "ddr", "ssd")
MOST_LISTED = 1024
"""Entries in an attribute that has one per rank."""
MOST_DESCRIBED = 32
"""Entries in an attribute that is a list of descriptions."""


def gather(prefix: str, readers: dict[str, Callable[[], Any]]) -> Attributes:
    found = {prefix + name: attempt(read, prefix + name) for name, read in readers.items()}
    return {name: value for name, value in found.items() if value is not None and value != []}


def attempt(read: Callable[[], Any], what: str) -> Any:
    try:
        return read()
    except (AttributeError, TypeError, KeyError) as error:
        warn_once(f"{what} is left out, since this TorchRec object differs: {error}")
        return None


def class_name(instance: object) -> str:
    return type(instance).__name__


def text(value: Any) -> str:
    return str(getattr(value, "value", value))[:256]
