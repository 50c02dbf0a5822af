"""Finds gradients that are reduced in every microbatch, where the last would do."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from torch_otel.model.outline import Outline
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at
from torch_otel.report.facts import Analysis, places

_REDUCTIONS = {("ddp", "all_reduce"), ("fsdp", "reduce_scatter"), ("fsdp", "all_reduce")}
_ADVICE = {
    "ddp": "Run the forward pass as well as the backward pass of every microbatch but the last inside "
    "model.no_sync(). DDP decides during the forward pass whether to reduce.",
    "fsdp": "For every microbatch but the last, call set_requires_gradient_sync(False), or use no_sync() "
    "with FSDP1. Each rank then holds whole gradients, so check that they fit.",
}


class _Repeats(NamedTuple):
    times: int
    origin: str
    size: int
    """Of one reduction of all the gradients."""
    needless: float
    """The seconds that all but the last hold the step up."""


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    steps = [[_repeats(each) for each in step.values()] for step in analysis.outlines.values()]
    # The rank that waits least has arrived last, so its wait is the transfer alone.
    found = [min(filter(None, step), key=lambda each: each.needless) for step in steps if all(step)]
    if len(found) < max(len(steps) / 2, 1) or analysis.layout.stages:
        return []
    needless, (times, origin, size, _) = sum(each.needless for each in found) / len(steps), found[0]
    share = needless / analysis.outlined_period * analysis.steady_share
    if share < thresholds.BOTTLENECK_SHARE:
        return []
    ranks = sorted(analysis.run.ranks)
    place = places.costliest(analysis.run, ranks, ["waiting"], thresholds.PLACE_SHARE * share)
    return [
        Bottleneck(
            "redundant_sync",
            share,
            ranks,
            f"Gradients are reduced {times} times for each optimizer step{at(place)}, where once would do. "
            f"That would win back about {share:.0%}.",
            [
                f"{origin.upper()} reduces {words.size(size)} in each of a step's {times} backward passes.",
                f"All but the last cost {words.seconds(needless)} a step.",
            ],
            _ADVICE[origin],
            place,
        )
    ]


def _repeats(outline: Outline) -> _Repeats | None:
    """The backward passes before the first update that reduce just what the last of them does."""
    updated_at = min(
        (start for kind, start, _ in outline.phases if kind == "optimizer"), default=None
    )
    if updated_at is None:
        return None
    starts = sorted(start for kind, start, _ in outline.phases if kind == "backward")
    passes: dict[int, list[int]] = defaultdict(list)
    for index, (call, _, start, _) in enumerate(outline.calls):
        if (call.origin, call.operation) in _REDUCTIONS and start < updated_at:
            passes[bisect_right(starts, start)].append(index)
    passes.pop(0, None)
    if len(passes) < 2:
        return None
    *earlier, last = passes.values()
    requests = [outline.calls[index][0] for index in last]
    repeated = [each for each in earlier if [outline.calls[i][0] for i in each] == requests]
    needless = {index for each in repeated for index in each}
    waits = [(start, end) for start, end, calls in outline.waits if needless.intersection(calls)]
    waited = sum(end - start for start, end in waits)
    for kind, began, ended in outline.phases if requests[0].origin == "ddp" else ():
        if kind == "backward":  # after its wait, DDP copies the reduced gradients back
            waited += ended - max((end for _, end in waits if began <= end <= ended), default=ended)
    size = sum(request.size for request in requests)
    return _Repeats(len(repeated) + 1, requests[0].origin, size, waited) if repeated else None
