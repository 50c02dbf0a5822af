"""Where a run's time went, from the start of its processes to their exit."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.public import public
from torch_otel.report.collected.run import Rank, Run
from torch_otel.report.facts import Analysis

PARTS = (
    "compute",
    "data",
    "communication",
    "waiting",
    "bubble",
    *names.INTERRUPTIONS,
    "gc",
    "other",
)


@public
class Budget(NamedTuple):
    """Means over ranks, in seconds. `report --json` prints it as it is."""

    wall: float
    """From the first step's start to the last one's end."""
    parts: dict[str, float]
    setup: float
    """Before the first step, and after the last."""
    teardown: float
    """The part of `setup` that came after."""
    restart: float
    """From the start of the run's first attempt to the start of this one, less the time in steps."""
    goodput: float


def of(analysis: Analysis, earlier: list[Run]) -> Budget | None:
    """None for an older folder, and for a run with no steps."""
    ranks = _accounted(analysis.run)
    if not ranks:
        return None
    parts = dict.fromkeys(PARTS, 0.0) | {
        a: _mean(ranks, names.RUN_TIME + a) for a in names.ACTIVITIES
    }
    waited, parts["communication"] = parts["communication"], 0.0
    for part, share in analysis.waits.shares(analysis.run.earlier_waits).items():
        parts[part] += waited * share
    wall, setup = sum(parts.values()), _mean(ranks, names.RUN_TIME + "setup")
    if wall <= 0:
        return None
    restart = 0.0
    if earlier:
        since_first = process_start(analysis.run) - min(map(process_start, earlier))
        restart = max(since_first - sum(map(seconds_in_steps, earlier)), 0.0)
    goodput = parts["compute"] / (wall + setup + restart)
    return Budget(wall, parts, setup, _mean(ranks, names.RUN_TEARDOWN), restart, goodput)


def _accounted(run: Run) -> list[Rank]:
    return [rank for rank in run.ranks.values() if names.RUN_TIME + "setup" in rank.summary]


def _mean(ranks: list[Rank], name: str) -> float:
    return fmean(float(rank.summary.get(name, 0.0)) for rank in ranks)


def seconds_in_steps(run: Run) -> float:
    return max((rank.totals.seconds for rank in run.ranks.values() if rank.totals), default=0.0)


def process_start(run: Run) -> float:
    """In seconds since 1970. Where no rank says, the start of its first span."""
    starts = [
        rank.totals.written_at / 1e9
        - sum(float(rank.summary.get(names.RUN_TIME + a, 0)) for a in (*names.ACTIVITIES, "setup"))
        for rank in _accounted(run)
        if rank.totals
    ]
    return min([*starts, run.start / 1e9])
