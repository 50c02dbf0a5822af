"""The job's items a second, over wall time from the first step's start to the last one's end."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from torch_otel.model import names, step_table
from torch_otel.report.collected.run import EVERY_STEP, Rank, Run, Totals
from torch_otel.report.facts import Analysis


def summarize(analysis: Analysis) -> dict[str, Any]:
    """By unit, the job's rate, and the same after warm-up and over whole epochs.

    The ranks of a replica work on the same samples. Some may not load them, so it counts its highest.
    """
    run, totals = analysis.run, _totals(analysis)
    rates: dict[str, float] = defaultdict(float)
    steady: dict[str, list[float | None]] = defaultdict(list)
    counting: Counter[str] = Counter()
    estimated: set[str] = set()
    for replica in analysis.layout.replicas():
        highest: dict[str, tuple[float, float | None]] = {}
        for number in replica & totals.keys():
            rank, (_, seconds, items, is_estimate) = run.ranks[number], totals[number]
            estimated.update(items if is_estimate else ())
            for unit, count in items.items() if seconds > 0 else ():
                if unit not in highest or count / seconds > highest[unit][0]:
                    later = _after_warm_up(rank, unit, count, seconds)
                    highest[unit] = count / seconds, later if run.window == EVERY_STEP else None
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


def items_per_step(analysis: Analysis) -> dict[str, float]:
    """By unit, the whole job's."""
    found: Counter[str] = Counter()
    for replica in analysis.layout.replicas():
        highest: Counter[str] = Counter()
        for rank in map(analysis.run.ranks.__getitem__, replica):
            items = rank.totals.items if rank.totals else {}
            highest |= Counter({unit: n / max(rank.step_count, 1) for unit, n in items.items()})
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


def _totals(analysis: Analysis) -> dict[int, Totals]:
    """By rank. Only the step table can give them for a part of the run."""
    if analysis.run.window == EVERY_STEP:
        return {number: rank.totals for number, rank in analysis.run.ranks.items() if rank.totals}
    table = analysis.every_step
    sums = {c: table.weights @ np.nan_to_num(table[c]) for c in ("period", *step_table.ITEMS)}
    return {
        rank: Totals(
            0,
            float(sums["period"][at]),
            {u: float(sums[u][at]) for u in step_table.ITEMS if sums[u][at]},
        )
        for at, rank in enumerate(table.ranks)
    }
