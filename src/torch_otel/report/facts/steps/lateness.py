"""How far behind its peers each rank is, step by step.

Every rank's step is equally long, so we compare own time: the step less its waiting. Only
durations are compared, and hosts' clocks need not agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps.table import Table


class Standing(NamedTuple):
    """One rank's means, in seconds a step."""

    own: float
    excess: float
    """Beyond the typical other rank that does the same work. 0 if there is none."""
    period: float


def groups(analysis: Analysis) -> Iterator[Table]:
    """Ranks that do the same work and communicate in their steps. The first step is warm-up."""
    run, table = analysis.run, analysis.table.since(1)
    memberships = {frozenset(run.members[group]) for group in run.step_groups}
    if analysis.layout.stages or not memberships:  # pipelines hold a stage's replicas together
        memberships = {frozenset(run.ranks)}
    for members in memberships:
        for alike in _by_work(analysis, members & run.ranks.keys()):
            peers = table.only(alike)
            if len(peers := peers.where(arrays.known(peers["own"]) > 1)):
                yield peers


def queued(table: Table) -> Array:
    """What waiting for a core cost. A host that is held up costs only what its device idles."""
    most = np.where(table["on_device"] > 0, table["device_idle"], table["own"])
    return np.asarray(np.minimum(table["queued"], most))


def excess(table: Table, seconds: Array) -> Array:
    """Beyond the typical other rank's."""
    # A rank that merges steps has fewer and longer ones in a roll-up, so those go by their share.
    scale = arrays.ratio(table.pace[:, None], table["period"])
    seconds = seconds * np.where((table.last > table.first)[:, None], scale, 1)
    return np.asarray(seconds - arrays.median_of_others(seconds))


def standings(analysis: Analysis, since_step: int = 1) -> dict[int, Standing]:
    found = {}
    for alike in _by_work(analysis, frozenset(analysis.run.ranks)):
        table = analysis.table.since(since_step).only(alike)
        own = table.mean("own")
        beyond = np.nan_to_num(own - arrays.median_of_others(own))
        for rank, figures in zip(
            table.ranks, np.c_[own, beyond, table.mean("period")], strict=True
        ):
            if not np.isnan(figures[0]):
                found[rank] = Standing(*figures.tolist())
    return dict(sorted(found.items()))


def _by_work(analysis: Analysis, ranks: frozenset[int]) -> list[list[int]]:
    by_work = defaultdict(list)
    for rank in ranks:
        by_work[analysis.layout.work_of(rank)].append(rank)
    return list(by_work.values())
