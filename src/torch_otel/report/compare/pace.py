"""A run's mean step, and how far chance may have moved it.

Steps are not independent: a slow spell lasts for many. So the error comes from the means of a few
long stretches of the run, and not from single steps.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import pairwise
from statistics import NormalDist, fmean, median, stdev
from typing import NamedTuple

from torch_otel.report.detectors import thresholds


class Pace(NamedTuple):
    """In seconds a step."""

    seconds: float
    error: float | None
    """The standard error. None with too few steps."""
    steps: int
    pause: float = 0.0
    """What one of its scheduled pauses adds to `seconds`."""
    long: tuple[int, ...] = ()
    """The steps that were far longer than usual, for no known cause."""

    @property
    def stretches(self) -> int:
        return min(self.steps, thresholds.STRETCHES)


def of(
    periods: Mapping[int, float],
    interruptions: Mapping[int, float],
    long_elsewhere: Collection[int] = (),
) -> Pace:
    """Both are by step. `interruptions` are the known pauses, such as checkpoints, within `periods`.

    `long_elsewhere` are the other run's long steps. A step that is long in both is no chance.
    """
    count = len(periods)
    if count < thresholds.COMPARED_STEPS:
        return Pace(fmean(periods.values()), None, count)
    # A pause that comes on schedule falls in some stretches and not in others, and yet is no chance.
    ordinary = {step: max(s - interruptions.get(step, 0.0), 0.0) for step, s in periods.items()}
    usual = median(ordinary.values())
    long = [step for step, s in ordinary.items() if s > thresholds.LONG_STEP * usual]
    ordinary |= dict.fromkeys(long if _is_regular(long) else {*long} & {*long_elsewhere}, usual)
    pauses = [periods[step] - s for step, s in ordinary.items() if periods[step] > s]
    in_order = list(ordinary.values())
    stretches = min(count, thresholds.STRETCHES)
    bounds = pairwise(count * index // stretches for index in range(stretches + 1))
    variance = stdev(fmean(in_order[a:b]) for a, b in bounds) ** 2 / stretches
    if pauses:
        spread = stdev(pauses) if len(pauses) > 1 else pauses[0] / 4
        variance += len(pauses) * (spread / count) ** 2
    pause = fmean(pauses or [0]) / count
    return Pace(fmean(periods.values()), math.sqrt(variance), count, pause, tuple(long))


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
