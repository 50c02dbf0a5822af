"""A pipeline's shape, and its bubble beside the one that its schedule should have."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.outline import Outline
from torch_otel.report.collected.run import Run
from torch_otel.report.facts.layout.grouping import Layout
from torch_otel.report.facts.replay.what_if import Replay

_FILL = {
    "ScheduleInterleavedZeroBubble": 1 / 3,
    "ScheduleZBVZeroBubble": 0.0,
    "ScheduleDualPipeV": 0.0,
}
"""The part of the usual time to fill and drain that is left, if a backward pass's halves each take
as long as a forward pass."""
_USUAL = ("ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleLoopedBFS")


class Pipeline(NamedTuple):
    """`report --json` prints it as it is."""

    schedule: str | None
    """None where the pipeline is inferred from its transfers."""
    ranks: int
    stages: int
    microbatches: int | None
    bubble: float | None
    """The share of a step that the mean rank spends waiting for other stages."""
    theoretical_bubble: float | None
    """The same if the stages were equal and transfers took no time. An inferred one's is 1F1B's."""


def of(run: Run, layout: Layout, steps: list[Mapping[int, Outline]]) -> Pipeline | None:
    ranks = layout.sizes["pipeline"]
    if not layout.stages or ranks < 2:
        return None
    declared = next((rank.pipeline for rank in run.ranks.values() if rank.pipeline), None)
    schedule, stages, microbatches = None, ranks, None
    if declared:
        schedule, stages, microbatches = declared.schedule, declared.stages, declared.microbatches
    elif steps and (first := steps[0].get(layout.ranks_of(0)[0])):
        stages, microbatches = _infer_shape(first, ranks)
    idle = [
        _waiting_for_stages(o) / o.seconds for step in steps for o in step.values() if o.seconds > 0
    ]
    fill = 1.0 if schedule is None or schedule in _USUAL else _FILL.get(schedule)
    theoretical = None
    if fill is not None and microbatches:
        theoretical = fill * (ranks - 1) / (microbatches * stages / ranks + fill * (ranks - 1))
    return Pipeline(
        schedule, ranks, stages, microbatches, fmean(idle) if idle else None, theoretical
    )


def filling(pipeline: Pipeline, replay: Replay) -> float:
    """The seconds of a step in which even the busiest stage waits for the pipeline to fill and drain."""
    waiting = replay.replayed - replay.without_bubble()
    if pipeline.theoretical_bubble is None:
        return waiting
    # Any more is uneven work or slow transfers.
    return min(waiting, pipeline.theoretical_bubble * replay.replayed)


def _infer_shape(first_stage: Outline, ranks: int) -> tuple[int, int | None]:
    """A first stage that sends to one rank sends each microbatch once. An interleaved one sends more."""
    sends = [request.peer for request, *_ in first_stage.calls if request.operation == "send"]
    passes = sum(kind == "backward" for kind, _, _ in first_stage.phases)
    return ranks, len(sends) if len(set(sends)) == 1 and passes in (0, len(sends)) else None


def _waiting_for_stages(outline: Outline) -> float:
    """Its time outside phases, less waits for collectives, and its waits for transfers inside them."""
    calls = outline.calls
    kinds = [
        (s, e, {calls[i][0].operation in names.TRANSFERS for i in w}) for s, e, w in outline.waits
    ]
    phases = [(start, end) for _, start, end in outline.phases]
    for_transfers = [(start, end) for start, end, kind in kinds if True in kind]
    collectives = [
        (a, b) for r, _, a, b in calls if b is not None and r.operation not in names.TRANSFERS
    ]
    collectives += [(start, end) for start, end, kind in kinds if True not in kind]
    outside = outline.seconds - _covered(phases + collectives + for_transfers)
    return max(outside, 0.0) + _covered(for_transfers)


def _covered(spans: list[tuple[float, float]]) -> float:
    total, reach = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reach), 0.0)
        reach = max(reach, end)
    return total
