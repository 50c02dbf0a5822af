"""Makes the outline of a traced step from its work."""

from __future__ import annotations

from collections.abc import Callable

from torch_otel.model import names
from torch_otel.model.outline import Outline, Request
from torch_otel.process.steps.measuring import Figures
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.work import Collective


def outline(step: ClosedStep, figures: Figures, place: Callable[[float], float]) -> Outline | None:
    """`place` gives the device's time for a host's. None where there is nothing sound to replay."""
    own = [work for work in step.work if work.thread is step.thread]
    calls = [work for work in own if isinstance(work, Collective) and len(work.group.ranks) > 1]
    if figures.unmeasured or step.shed or not calls:
        return None

    def at(host_time: float) -> float:
        return (place(host_time) if figures.on_device else host_time) - figures.start

    places = {call: index for index, call in enumerate(calls)}
    made = Outline(figures.end - figures.start, [], [], [])
    for work in own:
        if isinstance(work, Collective):
            if work in places:
                start, end = _start(work, at, figures), _end(work, at, figures)
                made.calls.append((_request(work), work.sequence, start, end))
            if work.blocking and work.end and work in places:
                made.waits.append((at(work.start), at(work.end), [places[work]]))
        elif work.kind == "wait" and work.end:
            awaited = [places[call] for call in work.calls if call in places]
            made.waits.append((at(work.start), at(work.end), awaited))
        elif work.kind == "phase" and work.end > work.start:
            gradients = (work.attributes or {}).get(names.GRADIENTS)
            kind = f"{work.name}.{gradients}" if gradients else work.name
            made.phases.append((kind, at(work.start), at(work.end)))
    return made


def _request(call: Collective) -> Request:
    peer = call.peer if call.is_transfer else None
    return Request(call.name, call.group.name, peer, call.request.origin, call.request.size)


def _start(call: Collective, at: Callable[[float], float], figures: Figures) -> float:
    """A reduction on a side stream begins once its gradients are there, which no mark of ours shows."""
    if call.device_seconds and call.name in ("reduce_scatter", "all_reduce"):
        return max(at(call.start), call.bounds()[0] - figures.start)
    return at(call.start)


def _end(call: Collective, at: Callable[[float], float], figures: Figures) -> float | None:
    """A call that ends at the job's own wait may have been complete long before."""
    if call.request.on_device:
        return call.bounds()[1] - figures.start if call.is_timed else None
    return at(call.end) if call.end and call.timing == "completion" else None
