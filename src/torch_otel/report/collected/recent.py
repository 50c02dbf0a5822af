"""Keeps a run that is read again and again to its recent steps, so that memory and time stay flat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from itertools import islice

from torch_otel.report.collected.run import Row, Run

_MOST_STEPS, _LEAST_STEPS = 500, 40
_MOST_ROWS = 40_000
_MOST_MATCHED = 20_000
_MOST_SEEN = 1_000_000


def trim(run: Run) -> dict[int, dict[int, Row]]:
    """Returns the rows that it dropped, by step and rank."""
    steps = max(min(_MOST_STEPS, _MOST_ROWS // max(len(run.ranks), 1)), _LEAST_STEPS)
    # One cut for all ranks, since a rank that stopped early still needs its peers' steps.
    last = [max(rank.rows) for rank in run.ranks.values() if rank.rows]
    first = max(min(last, default=0), max(last, default=0) - steps) - steps
    dropped: dict[int, dict[int, Row]] = defaultdict(dict)

    def older(by_step: Collection[int]) -> list[int]:
        return [step for step in by_step if step <= first][: len(by_step) - 1]

    for number, rank in run.ranks.items():
        for step in older(rank.rows):
            dropped[step][number] = rank.rows.pop(step)
        for step in older(rank.traced):
            del rank.traced[step]
    run.is_trimmed |= bool(dropped)
    for old in [step for step in run.traced_steps if step <= first and len(run.traced_steps) > 1]:
        if old != max(run.traced_steps):
            run.traced_steps.leave_out(old)
    for key in list(islice(run.matched, max(len(run.matched) - _MOST_MATCHED, 0))):
        del run.matched[key]
    for calls in run.calls.values():
        del calls.durations[:-_MOST_STEPS], calls.bandwidths[:-_MOST_STEPS]
    run.phases.clear()
    if len(run.seen) > _MOST_SEEN:
        run.seen.clear()
    return dropped
