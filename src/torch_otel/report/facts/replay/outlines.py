"""A traced step's outline: as its rank wrote it, or else put together from its spans."""

from __future__ import annotations

import contextlib
from bisect import bisect_right

from torch_otel.model import outline
from torch_otel.model.outline import Outline
from torch_otel.report.collected.traced_steps import TracedStep

_EDGE_SHARE = 0.02
"""Times from different streams disagree a little, so a call may seem to reach into a phase."""


def of(step: TracedStep, own: float) -> Outline | None:
    """`own` is its own time in phases. None where spans were left out, or the outline is damaged."""
    if step.packed is None:
        return _from_spans(step, own) if step.whole else None
    with contextlib.suppress(ValueError):
        return outline.unpack(step.packed)
    return None


def _from_spans(step: TracedStep, own: float) -> Outline:
    """Spans don't say where a rank waited, so that follows from their order.

    The first phase that begins after a call has ended depends on it, unless it is a send. A call
    inside a phase holds that phase up, if the rank's own time in phases shows that any did.
    """

    def at(nanoseconds: int) -> float:
        return (nanoseconds - step.start) / 1e9

    phases = sorted(((kind, at(a), at(b)) for kind, a, b in step.phases), key=lambda p: p[1])
    calls = [
        (request, sequence, at(start), None if end is None else at(end))
        for request, sequence, start, end in sorted(step.calls, key=lambda call: call[2])
    ]
    in_phases = sum(end - start for _, start, end in phases)
    waits_inside = in_phases - own > _EDGE_SHARE * in_phases
    starts, waits = [start for _, start, _ in phases], []
    buckets: dict[int, list[int]] = {}
    for index, (request, _, start, end) in enumerate(calls):
        if end is None:
            continue
        place = bisect_right(starts, end) - 1
        _, first, last = phases[place] if place >= 0 else ("", end, end)
        if waits_inside and first <= start and end <= last:
            if request.origin == "ddp":
                buckets.setdefault(place, []).append(index)
            else:
                waits.append((start, end, [index]))
        elif request.operation != "send":
            point = last if first + _EDGE_SHARE * (last - first) < end < last else end
            waits.append((point, point, [index]))
    for each in buckets.values():  # DDP waits for them all once it has issued the last
        waits.append((calls[each[-1]][2], max(calls[index][3] or 0.0 for index in each), each))
    return Outline(at(step.end), phases, calls, waits)
