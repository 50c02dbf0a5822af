"""Finds a line that reads values back from the GPU many times a step."""

from __future__ import annotations

import numpy as np

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at
from torch_otel.report.facts import Analysis, places


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    often = {
        number: reads
        for number, rank in analysis.run.ranks.items()
        if (
            reads := [
                e for e in rank.entries("reads") if e["calls"] >= thresholds.MANY_READS * e["steps"]
            ]
        )
    }
    if not often or analysis.table.steps < thresholds.LEAST_STEPS:
        return []
    lost = {number: sum(e["lost"] / e["steps"] for e in reads) for number, reads in often.items()}
    # The host may have been waiting for something else between two reads, with the GPU at work.
    idle = dict(
        zip(analysis.table.ranks, np.nan_to_num(analysis.table.mean("device_idle")), strict=True)
    )
    lost = {number: min(seconds, float(idle.get(number, 0))) for number, seconds in lost.items()}
    worst = max(lost, key=lost.__getitem__)
    share = min(lost[worst] / (float(np.median(analysis.table.pace)) or 1.0), 1.0)
    if (share := share * analysis.steady_share) < thresholds.BOTTLENECK_SHARE / 2:
        return []
    reads = often[worst]
    place, times = places.named_in(reads[0]), reads[0]["calls"] / reads[0]["steps"]
    return [
        Bottleneck(
            "host_sync",
            share,
            sorted(number for number in lost if lost[number] >= lost[worst] / 2),
            f"The host waits for the GPU {times:.0f} times a step{at(place)}, and each time the GPU then "
            f"runs out of work. Reading once a step would win back about {share:.0%}.",
            [
                f"{places.named_in(e)}: {e['calls'] / e['steps']:.0f} reads a step, which wait for "
                f"{words.seconds(e['waited'] / e['steps'])} in all."
                for e in reads
            ],
            "Keep the values on the GPU, stack them, and read them once a step or less often. "
            "item(), float() and an if on a tensor all wait.",
            place,
        )
    ]
