"""How much each step loses because ranks that do the same work take unequal times."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean, median_low
from typing import NamedTuple

from torch_otel.report.collected.run import Row
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import lateness


class Variation(NamedTuple):
    """One step's slowest rank against the mean of its group, in seconds."""

    lost: float
    slowest: int
    period: float
    by_cause: list[float]
    """`lost`, by `names.OWN_TIME`."""

    def at_most(self, seconds: float) -> Variation:
        if self.lost <= seconds:
            return self
        by_cause = [part * seconds / self.lost for part in self.by_cause]
        return self._replace(lost=seconds, by_cause=by_cause)


def by_step(analysis: Analysis, apart: set[int]) -> list[Variation]:
    """For the group that loses most in each step. Ranks set `apart` and the first step are left out."""
    worst: dict[int, Variation] = {}
    for members in lateness.groups(analysis):
        rows: dict[int, dict[int, Row]] = defaultdict(dict)
        for rank in set(members) - apart:
            for step, row in analysis.rows[rank].items():
                rows[step][rank] = row
        for step, found in rows.items():
            if step and len(found) > 1:
                varied = _variation(found)
                worst[step] = max(varied, worst.get(step, varied))
    return list(worst.values())


def _variation(rows: dict[int, Row]) -> Variation:
    slowest = max(rows, key=lambda rank: sum(rows[rank].own))
    means = map(fmean, zip(*(row.own for row in rows.values()), strict=True))
    by_cause = [own - mean for own, mean in zip(rows[slowest].own, means, strict=True)]
    period = median_low(row.period for row in rows.values())
    return Variation(sum(by_cause), slowest, period, by_cause)
