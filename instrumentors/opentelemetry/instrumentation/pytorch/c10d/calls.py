"""The life of one collective, the same under both taps: issued, launched, ended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.c10d.completions import Completions
from opentelemetry.instrumentation.pytorch.c10d.futures import BucketWaits
from opentelemetry.instrumentation.pytorch.c10d.gradients import GradientWaits
from opentelemetry.instrumentation.pytorch.c10d.groups import Known
from opentelemetry.instrumentation.pytorch.c10d.waits import Launch, Waits

from torch_otel.model.records import Request
from torch_otel.probe import Probe


class Kind(NamedTuple):
    """What a family of operators has in common."""

    name: str
    side: str | None
    """The tensors that give the size: `inputs`, `outputs`, or the `larger` of the two."""
    per_rank: bool = False
    """They are one rank's share: only the root has the whole."""
    has_peer: bool = False


KINDS = {
    "allreduce": Kind("all_reduce", "inputs"),
    "allgather": Kind("all_gather", "outputs"),
    "reduce_scatter": Kind("reduce_scatter", "inputs"),
    "alltoall": Kind("all_to_all", "larger"),
    "broadcast": Kind("broadcast", "inputs", has_peer=True),
    "reduce": Kind("reduce", "inputs", has_peer=True),
    "gather": Kind("gather", "inputs", per_rank=True, has_peer=True),
    "scatter": Kind("scatter", "outputs", per_rank=True, has_peer=True),
    "barrier": Kind("barrier", None),
    "monitored_barrier": Kind("barrier", None),
    "send": Kind("send", "inputs", has_peer=True),
    "recv": Kind("recv", "outputs", has_peer=True),
}


def kind_of(name: str) -> Kind | None:
    """Of an operator or hook name. Their variants, such as `_allgather_base_`, vary by version."""
    name = name.lower().strip("_")
    return next((kind for stem, kind in KINDS.items() if f"{name}_".startswith(f"{stem}_")), None)


class Tracker:
    """Both taps call it, on whichever thread issues the call.

    It never keeps a `Work`, and calls no method of one that belongs to a device: `get_future` can
    make the caller's stream wait, a callback takes a stream from the job's pool, and `wait`
    releases the tensors early.
    """

    def __init__(self, probe: Probe, waits: Waits) -> None:
        self.waits = waits
        self._probe = probe
        self._completions, self._gradients = Completions(probe), GradientWaits(probe)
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
    ) -> Launch | None:
        """`peer` is a rank in the group, or negative. None for a call that is only captured."""
        probe, sequences = self._probe, known.sequences
        communication, members = probe.communication, sequences.group.ranks
        tensors = outputs if kind.side == "outputs" else inputs
        try:
            size, sparse = tensors[0].nbytes if len(tensors) == 1 else _size(tensors), False
        except RuntimeError:  # a sparse tensor has no `nbytes`
            size, sparse = _size([p for t in tensors for p in (t._indices(), t._values())]), True
        if kind.per_rank:
            size *= len(members)
        elif kind.side == "larger":
            size = max(size, _size(outputs))
        dtype = device = None
        if tensors:
            dtype, on_device = tensors[0].dtype, not tensors[0].is_cpu
            if on_device:
                device = tensors[0].get_device()
        else:  # a barrier goes where the job's tensors are
            on_device = known.on_streams and (not known.on_host or communication.uses_device)
        scope = origins.of(kind.name, dtype)
        global_peer = members[peer] if 0 <= peer < len(members) else None
        request = Request(
            kind.name, size, dtype, global_peer, scope.origin, scope.detail, sparse, on_device
        )
        if not on_device:
            blocking = synchronous or scope.blocking
        elif probe.graphs.open and (graph := probe.graphs.being_captured()):
            graph.calls.append((request, sequences))
            return None
        else:  # any other backend works apart from the caller's stream, until the job waits
            synchronous &= known.on_streams
            blocking = synchronous and self.waits.local.batch is None
        issued = communication.issue(request, sequences, blocking=blocking, device=device)
        if not synchronous:
            if scope.origin == "ddp" and not scope.blocking:
                self._gradients.add(issued)
            elif not (returns_to_python or scope.blocking):
                self.waits.expect(issued, outputs or inputs)
        return Launch(issued, sequences, synchronous, scope.blocking, known.future_is_a_wait)

    def launched(self, launch: Launch, work: Any) -> None:
        """The backend has taken the call."""
        issued, communication = launch.issued, self._probe.communication
        has_future = False
        if issued.request.on_device:
            communication.launched_on_device(issued)
            if launch.waited_for_unseen and not launch.synchronous:
                wait = communication.begin_wait([issued])
                origins.at_end_of_scope(lambda: communication.end_wait(wait))
            elif launch.future_is_a_wait and not launch.synchronous:
                self.waits.watch_futures()
                if issued.request.origin == "ddp":
                    self._buckets.launched(issued)
        elif work is None:
            communication.completed(issued)
            return
        elif (future := _future_of(work)) is None:
            communication.has_no_future(issued)
        else:
            has_future = True
            self._completions.watch(issued, future)
        self.waits.launched(launch, has_future)

    def failed(self, launch: Launch, error: BaseException | None) -> None:
        error = error or RuntimeError("the operation failed as it was issued")
        self._probe.communication.rejected(launch.issued, launch.sequences, error)


def _future_of(host_work: Any) -> Any:
    try:
        return host_work.get_future()
    except RuntimeError:
        return None


def _size(tensors: Sequence[Any]) -> int:
    return sum([tensor.nbytes for tensor in tensors])
