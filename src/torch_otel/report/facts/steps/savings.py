"""What a run would save if ranks stopped spending time on something."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch_otel.report.collected.run import Row
from torch_otel.report.facts import Analysis


class Saving(NamedTuple):
    """Over the steps that have rows."""

    seconds: float
    share: float
    """Of the run's wall time."""
    steps: int
    """Those that were looked at."""
    by_step: dict[int, float]
    """For the steps that would save anything."""
    ranks: list[int]
    """Those that spend at least half as long on it as the rank that spends most."""


def of(
    analysis: Analysis, spent: Callable[[Row], float], apart: Collection[int] = (), since: int = 1
) -> Saving:
    """From step `since` on, and as if the ranks that are set `apart` were not there.

    A step is as long as its busiest rank makes it, so only that rank's time is saved. A pipeline's
    stages run one after another, so there any rank's is.
    """
    by_step, by_rank, steps = {}, defaultdict[int, float](float), 0
    for step, all_rows in analysis.by_step.items():
        rows = [(rank, row, spent(row)) for rank, row in all_rows.items() if rank not in apart]
        if step < since or not rows:
            continue
        steps += 1
        if not (saved := max(seconds for _, _, seconds in rows)) > 0:
            continue
        if not analysis.layout.stages:
            busy = [(sum(row.own) + row.interrupted, seconds) for _, row, seconds in rows]
            saved = max(busy)[0] - max(own - seconds for own, seconds in busy)
        by_step[step] = saved
        for rank, _, seconds in rows:
            by_rank[rank] += seconds
    total, most = sum(by_step.values()), max(by_rank.values(), default=0.0)
    ranks = sorted(rank for rank, seconds in by_rank.items() if seconds >= most / 2)
    return Saving(total, total / analysis.covered if total else 0.0, steps, by_step, ranks)
