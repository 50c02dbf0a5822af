"""Marks what `torch_otel` exports, so that pickles name it there and it can move freely."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    definition.__module__ = "torch_otel"
    return definition
