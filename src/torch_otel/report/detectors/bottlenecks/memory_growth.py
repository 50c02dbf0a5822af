"""Finds memory that rises steadily, and will reach its limit."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.facts import Analysis

_KINDS = {"process": "Host memory", "device_allocated": "GPU memory"}


class _Growth(NamedTuple):
    """Of one rank, in bytes."""

    rank: int
    per_step: float
    per_second: float
    first: float
    last: float


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    return [leak for _, leak in leaks(analysis)[:1]]


def leaks(analysis: Analysis) -> list[tuple[float, Bottleneck]]:
    """Each with the seconds that are left, the soonest first."""
    found = []
    for kind in _KINDS:
        growing = [each for n in sorted(analysis.run.ranks) if (each := _growth(analysis, n, kind))]
        if growing:
            left, worst = min(
                (_seconds_left(analysis, each, growing, kind), each) for each in growing
            )
            if left < thresholds.LEAK_HORIZON_S:
                found.append((left, _describe(kind, growing, worst, left)))
    return sorted(found, key=lambda each: each[0])


def _growth(analysis: Analysis, number: int, kind: str) -> _Growth | None:
    rank = analysis.run.ranks[number]
    readings = sorted(rank.memory_by_step.get(kind, {}).items())
    readings = [
        each
        for each in readings
        if each[0] >= thresholds.WARM_UP_STEPS and each[0] in analysis.run.window
    ]
    if not (readings and rank.totals and rank.totals.seconds > 0 and rank.step_count):
        return None
    latter_half = [each for each in readings if each[0] >= readings[-1][0] / 2]
    for stretch in (readings, latter_half):  # a leak may begin late
        if _is_steady(stretch):
            per_step = _rate(stretch[0], stretch[-1])
            steps_a_second = rank.step_count / rank.totals.seconds
            return _Growth(
                number, per_step, per_step * steps_a_second, stretch[0][1], stretch[-1][1]
            )
    return None


def _is_steady(readings: list[tuple[int, float]]) -> bool:
    if len(readings) < thresholds.FEW_STEPS:
        return False
    if readings[-1][1] - readings[0][1] < thresholds.LEAK_BYTES:
        return False
    # The first steps have most of the readings, so the last stretch is looked at by itself too.
    quarters = [readings[(len(readings) - 1) * n // 4] for n in range(5)]
    recent = max(
        each for each in readings if each[0] <= readings[-1][0] * 3 / 4 or each is readings[0]
    )
    least = thresholds.LEAK_STEADINESS * _rate(readings[0], readings[-1])
    return all(_rate(*pair) >= least for pair in (*pairwise(quarters), (recent, readings[-1])))


def _rate(earlier: tuple[int, float], later: tuple[int, float]) -> float:
    return (later[1] - earlier[1]) / (later[0] - earlier[0])


def _seconds_left(analysis: Analysis, own: _Growth, growing: list[_Growth], kind: str) -> float:
    """A GPU is one rank's, and a host's memory is shared by its ranks."""
    ranks = analysis.run.ranks
    limits = ranks[own.rank].memory_limits
    if kind != "process":
        return max(limits.get("device_reserved", math.inf) - own.last, 0.0) / own.per_second
    sharing = {n for n, rank in ranks.items() if rank.host == ranks[own.rank].host}
    rising = [each for each in growing if each.rank in sharing]
    used = sum(each.last for each in rising)
    used += sum(ranks[n].memory.get(kind, 0) for n in sharing - {each.rank for each in rising})
    limit = min(limits.get(name, math.inf) for name in ("process", "container"))
    return max(limit - used, 0.0) / sum(each.per_second for each in rising)


def _describe(kind: str, growing: list[_Growth], worst: _Growth, left: float) -> Bottleneck:
    ranks = [each.rank for each in growing]
    return Bottleneck(
        "memory_growth",
        0.0,
        ranks,
        f"{_KINDS[kind]} rises steadily on {words.rank_list(ranks)}, by {words.size(worst.per_step)} a step. "
        f"At that rate it runs out in {words.duration(left)}.",
        [
            f"On rank {worst.rank} it rose from {words.size(worst.first)} to {words.size(worst.last)}, "
            f"at a rate of {words.size(worst.per_second)} a second.",
            f"The time left after the last reading is {words.duration(left)}.",
        ],
        "Look for something that is kept from step to step. A sum or a list of losses keeps each step's "
        "graph alive, unless you call .detach() or .item() on what you add.",
    )
