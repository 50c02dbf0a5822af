"""Finds DDP sending rank 0's buffers to the others before each forward pass."""

from __future__ import annotations

from statistics import median_low

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at
from torch_otel.report.facts import Analysis, places

KIND = "broadcast", "ddp"


def exposed(analysis: Analysis) -> float:
    """The seconds of a step that their transfer takes."""
    return sum(s for kind, s in analysis.exposed_by_kind.items() if kind[::2] == KIND)


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    steps = list(analysis.outlines.values())
    firsts = [step[min(step)].calls for step in steps]
    sizes = [sum(c.size for c, *_ in calls if (c.operation, c.origin) == KIND) for calls in firsts]
    if len(steps) < thresholds.LEAST_STEPS or not (size := median_low(sizes)):
        return []
    seconds = exposed(analysis)
    timed = [entry for rank in analysis.run.ranks.values() for entry in rank.entries("buffers")]
    if timed and not (analysis.table["on_device"] > 0).any():
        # The least of them is without waiting for a peer.
        seconds = max(seconds, min(entry["seconds"] for entry in timed))
    share = min(seconds / analysis.outlined_period, 1.0) * analysis.steady_share
    if share < thresholds.BOTTLENECK_SHARE or seconds < thresholds.LATE_S / 2:
        return []
    place = places.named_in(timed[0]) if timed else None
    return [
        Bottleneck(
            "buffer_broadcast",
            share,
            sorted(analysis.run.ranks),
            f"DDP broadcasts {words.size(size)} of buffers before each step's forward pass. "
            f"broadcast_buffers=False{at(place)} would win back about {share:.0%}.",
            [f"Even the last rank to arrive spends {words.seconds(seconds)} a step on that."],
            "Give DistributedDataParallel broadcast_buffers=False. Constant buffers lose nothing by it. "
            "BatchNorm's running statistics then stay each rank's own, so evaluate with rank 0's.",
            place,
        )
    ]
