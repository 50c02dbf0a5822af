"""The job's items a second, over wall time from the first step's start to the last one's end."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from torch_otel.model import names
from torch_otel.report.load.run import Rank, Run


def summarize(run: Run, replicas: list[set[int]]) -> dict[str, Any]:
    """By unit, the job's rate, and the same over whole epochs.

    The ranks of a replica work on the same samples. Some may not load them, so it counts its highest.
    """
    rates: dict[str, float] = defaultdict(float)
    counting: Counter[str] = Counter()
    estimated: set[str] = set()
    for replica in replicas:
        highest: dict[str, float] = {}
        for rank in map(run.ranks.__getitem__, replica):
            if rank.totals is not None:
                items, seconds = rank.totals.items, rank.totals.seconds
            else:
                items, seconds = _typical_step(rank)
                estimated.update(items)
            for unit, count in items.items() if seconds > 0 else ():
                highest[unit] = max(highest.get(unit, 0.0), count / seconds)
        for unit, rate in highest.items():
            rates[unit] += rate
            counting[unit] += 1
    return {
        unit: {
            "per_second": rate,
            "estimated": unit in estimated,
            "epoch_per_second": fmean(run.epochs[unit]) * counting[unit]
            if run.epochs.get(unit)
            else None,
        }
        for unit, rate in sorted(rates.items())
    }


def _typical_step(rank: Rank) -> tuple[dict[str, float], float]:
    """For older folders: the mean items of a traced step, and the mean seconds of any step.

    Traced steps' own durations won't do. A slow step is traced for being slow, and the gaps between
    steps are in none of them.
    """
    first, last = rank.first_traced, rank.last_traced
    if first is None or last is None:
        return {}, 0.0
    items = {unit: count / len(rank.traced) for unit, count in rank.items.items()}
    if rank.rows:
        return items, fmean(row.period for row in rank.rows.values())
    steps = last.attributes[names.STEP_NUMBER] - first.attributes[names.STEP_NUMBER] + 1
    return items, (last.end - first.start) / 1e9 / max(steps, 1)
