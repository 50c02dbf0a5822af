"""Where each rank's steps went: own time by cause, waiting, checkpoints and evaluation."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from torch_otel.model import names
from torch_otel.report.arrays import percentiles
from torch_otel.report.facts import Analysis

_RARE = (names.GRAPH_PHASE, "rollout", "paused")


def summarize(analysis: Analysis) -> list[dict[str, Any]]:
    """An entry a rank. Means leave out the first step, which is warm-up, and percentiles roll-ups."""
    run, every, table = analysis.run, analysis.every_step, analysis.table
    table = table.since(1) if len(table) > 1 else table
    parts = (*names.CAUSES, names.GRAPH_PHASE, *names.PAUSES)
    means = {
        name: table.mean(name).tolist()
        for name in (*parts, "preparing", "on_device", "device_idle")
    }
    durations, traced = (every.one_by_one() or every)["duration"], _traced_phases(analysis)
    counts = every.weights @ ~np.isnan(every["period"])

    def phases(place: int) -> dict[str, float | None]:
        found = {p: means[p][place] for p in parts if means[p][place] or p not in _RARE}
        moved = means["preparing"][place]  # the budget counts it as compute
        found |= {"forward": found["forward"] + moved, "other": max(found["other"] - moved, 0.0)}
        untold = () if run.is_itemized else (p for p in names.INTERRUPTIONS if p not in _RARE)
        return found | dict.fromkeys(untold)

    return [
        {
            "rank": number,
            "host": run.ranks[number].host,
            "steps": round(counts[place]),
            "step_time": percentiles(durations[:, place]),
            "phases": phases(place) if is_measured else traced[number],
            "device_idle": means["device_idle"][place]
            if is_measured and means["on_device"][place]
            else None,
            "memory": run.ranks[number].memory,
        }
        for place, number in enumerate(every.ranks)
        for is_measured in [not np.isnan(means["waiting"][place])]
    ]


def _traced_phases(analysis: Analysis) -> dict[int, dict[str, float]]:
    """For ranks with no measured step: the mean of each phase's spans, which include any waiting."""
    seconds: dict[int, dict[str, float]] = defaultdict(lambda: dict.fromkeys(names.PHASES, 0.0))
    steps = defaultdict(set)
    for step, bars in analysis.timelines.items():
        for bar in bars:
            if bar.name in names.PHASES and step < analysis.step_counts[bar.rank]:
                seconds[bar.rank][bar.name] += (bar.end - bar.start) / 1e9
                steps[bar.rank].add(step)
    for rank, phases in seconds.items():
        phases.update({phase: each / len(steps[rank]) for phase, each in phases.items()})
    return seconds
