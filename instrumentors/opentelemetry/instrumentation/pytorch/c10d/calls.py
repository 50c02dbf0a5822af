"""The life of one collective, the same under both taps: issued, launched, ended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.c10d.completions import Completions
from opentelemetry.instrumentation.pytorch.c10d.futures import BucketWaits
from opentelemetry.instrumentation.pytorch.c10d.gradients import GradientWaits
from opentelemetry.instrumentation.pytorch.c10d.groups import Known
from opentelemetry.instrumentation.pytorch.c10d.kinds import Kind
from opentelemetry.instrumentation.pytorch.c10d.waits import Caller, Launch, Waits

from torch_otel.model.records import Request
from torch_otel.probe import Probe

# Past any property of a subclass's own.
_nbytes, _dtype, _is_cpu = (
    getattr(torch.Tensor, name).__get__ for name in ("nbytes", "dtype", "is_cpu")
)


class Tracker:
    """Both taps call it, on whichever thread issues the call.

    It never keeps a `Work`, and calls no method of one that belongs to a device: `get_future` can
    make the caller's stream wait, a callback takes a stream from the job's pool, and `wait`
    releases the tensors early.
    """

    def __init__(self, probe: Probe, waits: Waits) -> None:
        self.waits = waits
        self._probe = probe
        self._completions = Completions(probe)
        self._gradients = GradientWaits(probe, self._completions)
        self._buckets = BucketWaits(probe)

    def issue(
        self,
        known: Known,
        kind: Kind,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        peer: int,
        synchronous: bool,
        returns_to_python: bool,
    ) -> Launch:
        """`peer` is a rank in the group, or negative."""
        probe, sequences, name = self._probe, known.sequences, kind.name
        communication = probe.communication
        tensors = outputs if kind.side == "outputs" else inputs
        size, sparse, dtype, device = 0, False, None, None
        if tensors:
            first = tensors[0]
            try:
                size = _nbytes(first) if len(tensors) == 1 else _size(tensors)
            except RuntimeError:  # a sparse tensor has no `nbytes`
                size, sparse = (
                    _size([p for t in tensors for p in (t._indices(), t._values())]),
                    True,
                )
            dtype, on_device = _dtype(first), not _is_cpu(first)
            if on_device:
                device = torch.Tensor.get_device(first)
        else:  # a barrier goes where the job's tensors are
            on_device = known.on_streams and (not known.on_host or communication.uses_device)
        if kind.per_rank:
            size *= len(sequences.group.ranks)
        elif kind.side == "larger":
            size = max(size, _size(outputs))
        origin, detail, waited_for_unseen = origins.of(name, dtype)
        global_peer = None
        if peer >= 0 and peer < len(members := sequences.group.ranks):
            global_peer = members[peer]
        request = Request(name, size, dtype, global_peer, origin, detail, sparse, on_device)
        if not on_device:
            blocking = synchronous or waited_for_unseen
        else:  # any other backend works apart from the caller's stream, until the job waits
            synchronous &= known.on_streams
            blocking = synchronous and self.waits.local.caller.batch is None
        if on_device and probe.graphs.open and (graph := probe.graphs.being_captured()):
            if known.future_is_a_wait and origin == "ddp":  # see futures.py
                graph.marks = None
            issued = communication.capture(graph, request, sequences, blocking=blocking)
        else:
            issued = communication.issue(request, sequences, blocking=blocking, device=device)
        if not (synchronous or waited_for_unseen):
            if origin == "ddp":
                self._gradients.add(issued)
            elif not returns_to_python:
                self.waits.expect(issued, outputs or inputs)
        return Launch(
            issued, sequences, on_device, synchronous, waited_for_unseen, known.future_is_a_wait
        )

    def launched(self, launch: Launch, work: Any, returned_to: Caller | None = None) -> None:
        """The backend has taken the call. `returned_to` is given if Python gets the `Work`."""
        issued, has_future = launch.issued, False
        if launch.on_device:
            self._launched_on_device(launch)
        elif work is None:
            self._probe.communication.completed(issued)
        else:
            has_future = self._completions.watch(issued, work)
        if returned_to is not None:
            self.waits.launched(launch, has_future, returned_to, work)
        elif launch.on_device:
            self.waits.launched(launch, has_future, self.waits.local.caller, None)

    def failed(self, launch: Launch, error: BaseException | None) -> None:
        if error is None:
            error = RuntimeError("the operation failed as it was issued")
        self._probe.communication.rejected(launch.issued, launch.sequences, error)

    def _launched_on_device(self, launch: Launch) -> None:
        issued, communication = launch.issued, self._probe.communication
        communication.launched_on_device(issued)
        if launch.waited_for_unseen and not launch.synchronous:
            wait = communication.begin_wait([issued])
            origins.at_end_of_scope(lambda: communication.end_wait(wait))
        elif launch.future_is_a_wait and not launch.synchronous:
            self.waits.watch_futures()
            if issued.site.request.origin == "ddp" and not self._probe.graphs.open:
                self._buckets.launched(issued)


def _size(tensors: Sequence[Any]) -> int:
    return sum(map(_nbytes, tensors))
