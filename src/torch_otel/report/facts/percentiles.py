"""Percentiles by nearest rank, so that each is a value that was measured."""

from __future__ import annotations

from collections.abc import Iterable


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    ordered = sorted(values)
    return {
        f"p{percent}": ordered[max(0, -(-len(ordered) * percent // 100) - 1)] if ordered else None
        for percent in (50, 95, 99)
    }
