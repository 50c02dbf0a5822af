"""Where a run's time went, from the start of its processes to their exit."""

from __future__ import annotations

from statistics import fmean
from typing import NamedTuple

import numpy as np

from torch_otel.model import names, step_table
from torch_otel.model.public import public
from torch_otel.report import arrays
from torch_otel.report.collected.run import EVERY_STEP, Rank, Run
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps.table import Table
from torch_otel.report.facts.steps.waiting import Waits
from torch_otel.report.facts.stops.endings import standing_error, standing_stall

PARTS = (
    "compute",
    "data",
    "communication",
    "waiting",
    "bubble",
    *names.INTERRUPTIONS,
    "gc",
    "other",
    "paused",
)


@public
class Budget(NamedTuple):
    """Means over ranks, in seconds. `report --json` prints it as it is."""

    wall: float
    """From the first step's start to the last one's end."""
    parts: dict[str, float]
    """The parts below, which add up to `wall`."""
    setup: float
    """Before the first step, and after the last."""
    teardown: float
    """The part of `setup` that came after."""
    restart: float
    """From the start of the run's first attempt to the start of this one, less the time in steps."""
    goodput: float
    """`compute` over the sum of `wall`, `setup`, `restart` and `stalled`."""
    stalled: float = 0.0
    """For how long it has hung since its last step."""


def of(analysis: Analysis, earlier: list[Run], *, is_hung: bool = False) -> Budget | None:
    """None for a run with no steps, or no totals."""
    run = analysis.run
    if not (ranks := _accounted(run)):
        return None
    if is_whole := run.window == EVERY_STEP:
        spent = {activity: _mean(ranks, names.RUN_TIME + activity) for activity in names.ACTIVITIES}
        parts = _with_waiting_split(spent, analysis.waits)
    else:
        parts = of_steps(analysis, analysis.every_step)
    if (wall := sum(parts.values())) <= 0:
        return None
    setup, teardown = (
        _mean(ranks, n) * is_whole for n in (names.RUN_TIME + "setup", names.RUN_TEARDOWN)
    )
    restart = stalled = 0.0
    if earlier and is_whole:
        since_first = process_start(run) - min(map(process_start, earlier))
        restart = max(since_first - sum(map(seconds_in_steps, earlier)), 0.0)
    if is_hung:
        stalled = fmean(map(_seconds_hung, ranks))
        # A rank that has exited counted that time as teardown.
        twice = fmean(min(_seconds_hung(r), r.summary.get(names.RUN_TEARDOWN, 0)) for r in ranks)
        setup, teardown = setup - twice * is_whole, teardown - twice * is_whole
    goodput = parts["compute"] / (wall + setup + restart + stalled)
    return Budget(wall, parts, setup, teardown, restart, goodput, stalled)


def overhead(run: Run) -> dict[str, float] | None:
    """The CPU that we used, in the mean rank and step of the whole run."""
    ranks = [rank for rank in run.ranks.values() if names.RUN_OVERHEAD in rank.summary]
    steps = [r.totals.seconds / r.step_count for r in ranks if r.totals and r.step_count]
    if sum(steps) <= 0:
        return None
    seconds = _mean(ranks, names.RUN_OVERHEAD)
    return {"seconds_per_step": seconds, "share": min(seconds / fmean(steps), 1.0)}


def of_steps(analysis: Analysis, table: Table) -> dict[str, float]:
    """The mean rank's seconds in these rows, by part."""

    def total(*columns: str) -> float:
        by_rank = sum(table.weights @ np.nan_to_num(table[column]) for column in columns)
        return float(np.sum(by_rank) / max(np.sum(arrays.known(table["period"].T) > 0), 1))

    spent = {
        activity: total(activity) for activity in names.ACTIVITIES if activity in step_table.PARTS
    }
    spent["compute"] = total(*names.COMPUTE, "preparing", "unknown")
    spent["other"] -= total("preparing")
    spent["communication"] = total("waiting")
    return _with_waiting_split(spent, analysis.waits_in(table))


def _with_waiting_split(spent: dict[str, float], waits: Waits) -> dict[str, float]:
    parts = dict.fromkeys(PARTS, 0.0) | spent | {"communication": 0.0}
    for part, share in waits.shares().items():
        parts[part] += spent["communication"] * share
    return parts


def _seconds_hung(rank: Rank) -> float:
    """From its last progress to its last word."""
    stall = standing_stall(rank)
    if (stuck := stall.span if stall else standing_error(rank)) is None:
        return 0.0
    words = filter(None, (stuck, standing_error(rank), rank.exit, rank.launchers_word))
    return (max(span.end for span in words) - stuck.start) / 1e9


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
