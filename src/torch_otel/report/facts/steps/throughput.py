"""The job's items a second, over wall time from the first step's start to the last one's end."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from torch_otel.model import names
from torch_otel.report.collected.run import Rank, Run


def summarize(run: Run, replicas: list[set[int]]) -> dict[str, Any]:
    """By unit, the job's rate, and the same after warm-up and over whole epochs.

    The ranks of a replica work on the same samples. Some may not load them, so it counts its highest.
    """
    rates: dict[str, float] = defaultdict(float)
    steady: dict[str, list[float | None]] = defaultdict(list)
    counting: Counter[str] = Counter()
    estimated: set[str] = set()
    for replica in replicas:
        highest: dict[str, tuple[float, float | None]] = {}
        for rank in map(run.ranks.__getitem__, replica):
            if rank.totals is not None:
                items, seconds = rank.totals.items, rank.totals.seconds
            else:
                items, seconds = _typical_step(rank)
                estimated.update(items)
            for unit, count in items.items() if seconds > 0 else ():
                if unit not in highest or count / seconds > highest[unit][0]:
                    highest[unit] = count / seconds, _after_warm_up(rank, unit, count, seconds)
        for unit, (rate, steady_rate) in highest.items():
            steady[unit].append(steady_rate)
            rates[unit] += rate
            counting[unit] += 1
    return {
        unit: {
            "per_second": rate,
            "steady_per_second": None if None in steady[unit] else sum(filter(None, steady[unit])),
            "estimated": unit in estimated,
            "epoch_per_second": fmean(run.epochs[unit]) * counting[unit]
            if run.epochs.get(unit)
            else None,
        }
        for unit, rate in sorted(rates.items())
    }


def items_per_step(run: Run, replicas: list[set[int]]) -> dict[str, float]:
    """By unit, the whole job's."""
    found: Counter[str] = Counter()
    for replica in replicas:
        highest: Counter[str] = Counter()
        for rank in map(run.ranks.__getitem__, replica):
            items, steps = (
                (rank.totals.items, rank.step_count) if rank.totals else (_typical_step(rank)[0], 1)
            )
            highest |= Counter({unit: count / max(steps, 1) for unit, count in items.items()})
        found += highest
    return dict(found)


def flops(run: Run) -> dict[str, Any] | None:
    """The job's floating-point operations a second, and their share of its devices' peak."""
    counted = [
        (float(rank.summary[names.RUN_FLOPS]) / rank.totals.seconds, rank.summary)
        for rank in run.ranks.values()
        if names.RUN_FLOPS in rank.summary and rank.totals and rank.totals.seconds > 0
    ]
    if not counted:
        return None
    peaks = [float(summary.get(names.RUN_FLOPS_PEAK, 0)) for _, summary in counted]
    rates, sources = [rate for rate, _ in counted], {s[names.FLOPS_SOURCE] for _, s in counted}
    return {
        "per_second_per_rank": fmean(rates),
        "peak": fmean(peaks) if all(peaks) else None,
        "utilization": sum(rates) / sum(peaks) if all(peaks) else None,
        "source": "given" if sources == {"given"} else "estimated",
    }


def _after_warm_up(rank: Rank, unit: str, count: float, seconds: float) -> float | None:
    rest = seconds - float(rank.summary.get(names.RUN_WARM_UP, seconds))
    before = float(rank.summary.get(names.RUN_WARM_UP_ITEMS + unit, 0))
    return (count - before) / rest if rest > 0 else None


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
