"""A run's mean step, and how far chance may have moved it.

Steps are not independent: a slow spell lasts for many. So the error comes from the means of a few
long stretches of the run, and not from single steps.
"""

from __future__ import annotations

import math
from itertools import pairwise
from statistics import NormalDist, fmean, median, stdev
from typing import NamedTuple

from torch_otel.report.rules import thresholds


class Pace(NamedTuple):
    """In seconds a step."""

    seconds: float
    error: float | None
    """The standard error. None with too few steps."""
    steps: int
    pause: float = 0.0
    """What one of its scheduled pauses adds to `seconds`."""

    @property
    def stretches(self) -> int:
        return min(self.steps, thresholds.STRETCHES)


def of(periods: list[float], interruptions: list[float]) -> Pace:
    """Both are by step. `interruptions` are the known pauses, such as checkpoints, within `periods`."""
    count = len(periods)
    if count < thresholds.COMPARED_STEPS:
        return Pace(fmean(periods), None, count)
    # A pause that comes on schedule falls in some stretches and not in others, and yet is no chance.
    ordinary = [
        max(period - known, 0.0) for period, known in zip(periods, interruptions, strict=True)
    ]
    usual = median(ordinary)
    long = [step for step, s in enumerate(ordinary) if s > thresholds.LONG_STEP * usual]
    for step in long if _is_regular(long) else ():
        ordinary[step] = usual
    pauses = [period - s for period, s in zip(periods, ordinary, strict=True) if period > s]
    stretches = min(count, thresholds.STRETCHES)
    bounds = pairwise(count * index // stretches for index in range(stretches + 1))
    variance = stdev(fmean(ordinary[a:b]) for a, b in bounds) ** 2 / stretches
    if pauses:
        spread = stdev(pauses) if len(pauses) > 1 else pauses[0] / 4
        variance += len(pauses) * (spread / count) ** 2
    return Pace(fmean(periods), math.sqrt(variance), count, fmean(pauses or [0]) / count)


def interval(change: float, baseline: Pace, candidate: Pace) -> list[float] | None:
    """The 95% interval of `change`, by Welch's method on the logarithm of the ratio."""
    if baseline.error is None or candidate.error is None:
        return None
    variances = [
        (baseline.error / baseline.seconds) ** 2,
        (candidate.error / candidate.seconds) ** 2,
    ]
    sides = baseline, candidate
    weight = sum(v**2 / (side.stretches - 1) for v, side in zip(variances, sides, strict=True))
    within_runs = (
        _student(sum(variances) ** 2 / weight) * math.sqrt(sum(variances)) if weight else 0.0
    )
    # Runs of different lengths may stop just before a pause, or just after one.
    cut = (
        max(side.pause / side.seconds for side in sides) if baseline.steps != candidate.steps else 0
    )
    width = math.hypot(within_runs, thresholds.BETWEEN_RUNS, cut)
    return [(1 + change) * math.exp(sign * min(width, 10)) - 1 for sign in (-1, 1)]


def _is_regular(steps: list[int]) -> bool:
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    return len(steps) >= thresholds.RECURRING and min(gaps) > 1 and max(gaps) <= 1.25 * min(gaps)


def _student(freedom: float) -> float:
    """The 97.5th percentile of Student's t by Fisher's expansion, within 0.2% from 5 degrees on."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
