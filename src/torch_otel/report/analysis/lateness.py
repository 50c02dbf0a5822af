"""How far behind its peers each rank is, step by step.

Every rank's step is equally long, so we compare own time: the step less its waiting. Only
durations are compared, and hosts' clocks need not agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from torch_otel.report.analysis import Analysis


class Lateness(NamedTuple):
    """One rank against the other members of a group in one step, in seconds."""

    step: int
    excess: float
    """Own time beyond that of the typical other member."""
    period: float
    peer: int
    """The typical other member."""


def groups(analysis: Analysis) -> Iterator[list[int]]:
    """Only ranks that communicate in their steps can hold each other up."""
    run = analysis.run
    memberships = {frozenset(run.members[group]) for group in run.step_groups} or {
        frozenset(run.ranks)
    }
    for members in memberships:
        measured = sorted(r for r in members if analysis.rows.get(r))
        if len(measured) > 1:
            yield measured


def by_rank(analysis: Analysis, members: list[int]) -> dict[int, list[Lateness]]:
    """Each member's lateness in every step that another member has too, in order."""
    by_step: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for rank in members:
        for step, row in analysis.rows[rank].items():
            by_step[step].append((sum(row.own), rank))
    series: dict[int, list[Lateness]] = defaultdict(list)
    for step in sorted(by_step):
        ordered = sorted(by_step[step])
        if step == 0 or len(ordered) < 2:  # the first step is warm-up
            continue
        period = median_low(analysis.rows[rank][step].period for _, rank in ordered)
        middles = (len(ordered) - 2) // 2, (len(ordered) - 1) // 2  # of the others
        for place, (own, rank) in enumerate(ordered):
            (low, peer), (high, _) = (ordered[middle + (place <= middle)] for middle in middles)
            series[rank].append(Lateness(step, own - (low + high) / 2, period, peer))
    return series
