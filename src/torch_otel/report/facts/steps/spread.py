"""How far each rank's own time is from that of the ranks that do the same work."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean, median
from typing import NamedTuple

from torch_otel.report.facts import Analysis


class Standing(NamedTuple):
    """One rank's means over the steps after the first, in seconds."""

    own: float
    excess: float
    """Beyond the typical other rank that does the same work. 0 if there is none."""
    period: float


def by_rank(analysis: Analysis, since_step: int = 1) -> dict[int, Standing]:
    alike: dict[object, dict[int, tuple[float, float]]] = defaultdict(dict)
    for rank, by_step in analysis.rows.items():
        if rows := [row for step, row in by_step.items() if step >= since_step]:
            means = fmean(sum(row.own) for row in rows), fmean(row.period for row in rows)
            alike[analysis.layout.work_of(rank)][rank] = means
    found = {}
    for ranks in alike.values():
        ordered = sorted(own for own, _ in ranks.values())
        middle = median(ordered)
        # Leaving a rank out moves the median of the rest to the other side.
        for_slow, for_quick = median(ordered[:-1] or ordered), median(ordered[1:] or ordered)
        for rank, (own, period) in ranks.items():
            found[rank] = Standing(own, own - (for_slow if own >= middle else for_quick), period)
    return dict(sorted(found.items()))
