"""The life of one collective, the same under both taps: issued, launched, ended."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.c10d.completions import Completions
from opentelemetry.instrumentation.pytorch.c10d.groups import Known
from opentelemetry.instrumentation.pytorch.c10d.waits import Waits, end

from torch_otel.capture.device import Mark
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model.records import Collective


class Kind(NamedTuple):
    name: str
    side: str | None
    """The tensors that give the size: `inputs`, `outputs`, or the `larger` of the two."""
    per_rank: bool = False
    """They are one rank's share: only the root has the whole."""
    has_peer: bool = False
    transfer: bool = False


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
    "send": Kind("send", "inputs", has_peer=True, transfer=True),
    "recv": Kind("recv", "outputs", has_peer=True, transfer=True),
}


def kind_of(name: str) -> Kind | None:
    """Of an operator or hook name. Their variants, such as `_allgather_base_`, vary by version."""
    name = name.lower().strip("_")
    return next((kind for stem, kind in KINDS.items() if f"{name}_".startswith(f"{stem}_")), None)


class Tracker:
    def __init__(self, runtime: Runtime, waits: Waits, completions: Completions) -> None:
        self._runtime = runtime
        self.waits = waits
        self._marks: dict[Collective, Mark] = {}
        self._completions = completions

    def issue(
        self,
        known: Known,
        kind: Kind,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        peer: int,
        blocking: bool,
    ) -> Collective:
        """`peer` is a rank in the group, or negative."""
        group, recorder = known.group, self._runtime.recorder
        tensors = outputs if kind.side == "outputs" else inputs
        call = Collective(kind.name, group, 0, tensors[0].dtype if tensors else None, 0.0)
        try:
            call.size = tensors[0].nbytes if len(tensors) == 1 else _size(tensors)
        except RuntimeError:  # a sparse tensor has no `nbytes`
            call.size, call.sparse = (
                _size([p for t in tensors for p in (t._indices(), t._values())]),
                True,
            )
        if kind.per_rank:
            call.size *= len(group.ranks)
        elif kind.side == "larger":
            call.size = max(call.size, _size(outputs))
        if 0 <= peer < len(group.ranks):
            call.peer = group.ranks[peer]
        if not kind.transfer:
            call.sequence = group.issued = group.issued + 1
        elif call.peer is not None:
            call.sequence = group.next_transfer(kind.name, call.peer)
        call.blocking = blocking
        if origins.local.scope or origins.Marks.buckets is not None or origins.Marks.torchrec:
            origins.assign(call)
        if known.on_device and self._runs_on_device(known, tensors):
            self._begin_on_device(call)
        elif not call.blocking and outputs:
            self.waits.expect(call, outputs[0])
        call.start = perf_counter()
        recorder.add_work(call)
        return call

    def launched(self, call: Collective, work: Any, synchronous: bool) -> None:
        """The backend has taken the call. We never keep `work`."""
        if call.device_backend:
            self._launched_on_device(call, work, synchronous)
            return
        if work is None:
            call.end = perf_counter()
            return
        try:
            future = work.get_future()
        except RuntimeError:
            future = None
        if future is None:
            call.timing = "wait"
        else:
            self._completions.watch(call, future)
        self.waits.launched(call, synchronous and future is not None)

    def failed(self, call: Collective, error: BaseException | None) -> None:
        """The call raised. If it never reached the backend, the next takes its number."""
        self._runtime.recorder.device.release(self._marks.pop(call, None))
        end(call, error or RuntimeError("the operation failed as it was issued"))
        if call.name not in ("barrier", "send", "recv") and call.sequence == call.group.issued:
            call.group.issued -= 1
            call.sequence = 0

    def _runs_on_device(self, known: Known, tensors: Sequence[Any]) -> bool:
        if tensors:
            return not tensors[0].is_cpu
        device = self._runtime.recorder.device.device  # a barrier goes where the job's tensors are
        return not known.on_host or (device is not None and device.current() is not None)

    def _begin_on_device(self, call: Collective) -> None:
        recorder = self._runtime.recorder
        call.device_backend, call.timing = True, "launch"
        call.blocking &= call.origin != "fsdp"  # synchronous, but on a stream of its own
        if recorder.device.times_collectives(recorder.steps.number) and (
            mark := recorder.device.mark()
        ):
            self._marks[call] = mark

    def _launched_on_device(self, call: Collective, work: Any, synchronous: bool) -> None:
        """A synchronous call runs on the caller's stream, and others on the backend's own."""
        recorder, clock = self._runtime.recorder, self._runtime.recorder.device
        if (start := self._marks.pop(call, None)) is not None:
            marks = [clock.mark()] if synchronous else _marks_after(work, clock.mark)
            clock.time(call, start, marks[0] if marks else None)
            clock.release(start, *marks)
            if recorder.steps.open.start is None:
                clock.seal()  # no step's end will
        call.end = perf_counter()
        self.waits.launched(call, synchronous)


def _marks_after(work: Any, mark: Any) -> list[Mark | None]:
    """A device future is complete at once, and calls back on a stream that follows the work."""
    marks: list[Mark | None] = []
    try:
        future = work.get_future()
    except (AttributeError, RuntimeError):  # inside a coalescing block there is no work yet
        return marks
    if future is not None and future.done():
        future.add_done_callback(lambda _: marks.append(mark()))
    return marks


def _size(tensors: Sequence[Any]) -> int:
    return sum([tensor.nbytes for tensor in tensors])
