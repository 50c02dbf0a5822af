"""How far behind its peers each rank is, step by step.

Every rank's step is equally long, so we compare own time: the step less its waiting. Only
durations are compared, and hosts' clocks need not agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from torch_otel.report.facts import Analysis


class Lateness(NamedTuple):
    """One rank against the other members of a group in one step, in seconds."""

    step: int
    excess: float
    """Own time beyond that of the typical other member."""
    period: float
    peer: int
    """The typical other member."""
    members: list[int]


def groups(analysis: Analysis) -> Iterator[list[int]]:
    """Ranks that can be compared: they do the same work, and communicate in their steps."""
    run, layout = analysis.run, analysis.layout
    memberships = {frozenset(run.members[group]) for group in run.step_groups}
    if layout.stages or not memberships:  # the pipelines hold all of a stage's replicas together
        memberships = {frozenset(run.ranks)}
    for members in memberships:
        by_work = defaultdict(list)
        for rank in sorted(members):
            if analysis.rows.get(rank):
                by_work[layout.work_of(rank)].append(rank)
        yield from (peers for peers in by_work.values() if len(peers) > 1)


def lead(analysis: Analysis, rank: int, late: Lateness, fixed: set[int]) -> float:
    """How much of a rank's excess would go if the `fixed` ranks were typical: the next slowest is left."""
    own = sum(analysis.rows[rank][late.step].own)
    others = (
        analysis.rows[member].get(late.step) for member in late.members if member not in fixed
    )
    return max(min([late.excess, *(own - sum(row.own) for row in others if row)]), 0.0)


def by_rank(analysis: Analysis, members: list[int]) -> dict[int, list[Lateness]]:
    """Each member's lateness in every step that another member has too, in order."""
    stages = analysis.layout.stages
    later = [rank for rank in members if stages.get(rank)]
    if 0 < len(later) < len(members):
        # A first stage computes no gradient for its input, so it is no yardstick for the others.
        first = {
            rank: each for rank, each in _compare(analysis, members).items() if rank not in later
        }
        return first | _compare(analysis, later)
    return _compare(analysis, members)


def _compare(analysis: Analysis, members: list[int]) -> dict[int, list[Lateness]]:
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
            series[rank].append(Lateness(step, own - (low + high) / 2, period, peer, members))
    return series
