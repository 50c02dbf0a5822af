"""Where each rank's steps went: own time by cause, waiting, checkpoints and evaluation."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import Any

from torch_otel.model import names
from torch_otel.report.collected.run import Rank, Row, Run
from torch_otel.report.facts.percentiles import percentiles


def waiting(row: Row) -> float:
    """The seconds that it is known to have waited. Older folders know that only inside the step."""
    return row.exposed if row.pauses is None else row.pauses.waiting


def most_waiting(row: Row) -> float:
    """The longest that it can have waited. In older folders, this takes in any checkpoint."""
    return max(row.period - sum(row.own), 0) if row.pauses is None else row.pauses.waiting


def summarize(run: Run) -> list[dict[str, Any]]:
    """An entry a rank, over all of its own steps."""
    traced = _traced_phases(run)
    return [
        {
            "rank": number,
            "host": rank.host,
            "steps": len(durations := rank.durations),
            "step_time": percentiles(durations.values()),
            "phases": _mean_parts(rank, alone=run.world_size == 1) or traced[number],
            "device_idle": _mean_idle(rank),
            "memory": rank.memory,
        }
        for number, rank in sorted(run.ranks.items())
    ]


def _mean_idle(rank: Rank) -> float | None:
    idle = [row.device_idle for step, row in rank.rows.items() if step]
    known = [seconds for seconds in idle if seconds is not None]
    return fmean(known) if known else None


def _mean_parts(rank: Rank, *, alone: bool) -> dict[str, float | None]:
    """Means that leave out the first step, which is warm-up. None is a part that wasn't recorded."""
    rows = [row for step, row in rank.rows.items() if step or len(rank.rows) == 1]
    if not rows:
        return {}
    parts: dict[str, float | None] = {
        cause: fmean(row.own[index] for row in rows) for index, cause in enumerate(names.CAUSES)
    }
    if graph := fmean(row.own[names.OWN_TIME.index(names.GRAPH_PHASE)] for row in rows):
        parts[names.GRAPH_PHASE] = graph
    if recorded := [row.pauses for row in rows if row.pauses is not None]:
        means = map(fmean, zip(*recorded, strict=True))
        return parts | dict(zip(names.HISTORY_PAUSES, means, strict=True))
    waited = 0.0 if alone else fmean(map(waiting, rows))
    return parts | {"waiting": waited} | dict.fromkeys(names.INTERRUPTIONS)


def _traced_phases(run: Run) -> dict[int, dict[str, float]]:
    """For ranks with no rows: the mean of each phase's spans, which include any waiting."""
    means: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(names.PHASES, 0.0))
    for (number, step, phase), seconds in run.phases.items():
        if step in (traced := run.ranks[number].traced):
            means[number][phase] += seconds / len(traced)
    return means
