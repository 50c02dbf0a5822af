"""Which ranks' GPUs ran at low clocks, and why."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

from torch_otel.report.collected.run import Run


class Throttling(NamedTuple):
    """One reason for low clocks, with the share of readings that gave it."""

    reason: str
    share: float
    usual: float
    """The same share on the typical other rank."""


def of(run: Run, rank: int) -> list[Throttling]:
    """The commonest reason comes first."""
    others = [each.throttled for number, each in run.ranks.items() if number != rank]
    found = [
        Throttling(reason, share, median([each.get(reason, 0.0) for each in others] or [0.0]))
        for reason, share in run.ranks[rank].throttled.items()
    ]
    return sorted(found, key=lambda each: (-each.share, each.reason))
