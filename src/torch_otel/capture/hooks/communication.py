"""What instrumentors of a communication library report: groups, calls and the job's waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from opentelemetry.trace import SpanContext

from torch_otel.capture.hooks.captured import Graph
from torch_otel.capture.hooks.sequences import Sequences
from torch_otel.capture.recorder import Recorder, users_span
from torch_otel.capture.steps.machine import State
from torch_otel.capture.steps.threads import Threads
from torch_otel.capture.system import places
from torch_otel.model import names
from torch_otel.model.records import (
    Began,
    Ended,
    Failure,
    Finished,
    Group,
    GroupGone,
    Issued,
    Renumbered,
    Request,
    RoleChanged,
    Spent,
    Thread,
    Unwatched,
)

_MOST_UNAWAITED = 64
_CAPTURED = -1
"""The number of a call, and the time of a wait, that only goes into a graph."""
_DECLARED = State.DECLARED  # looking up an enum's member is slow


class Communication:
    """Records calls and waits. Any thread may call it, a backend's own too.

    On a device, a wait is marked on the compute stream just before and just after the job makes
    that stream wait. Nothing here touches the backend's own streams, events or futures.
    """

    def __init__(self, recorder: Recorder, threads: Threads) -> None:
        self._recorder, self._device, self._add = recorder, recorder.device, recorder.add
        self._now = recorder.clock.now
        self._here, self._numbering = threads.here, threads.numbering
        self._carried: dict[int, dict[int, Issued]] = defaultdict(dict)
        """By side stream and address: the calls that it is held up by, and that compute hasn't waited for."""
        self._side_starts: dict[int, int] = {}
        """The side stream of each call that was marked there and isn't launched yet."""
        self.being_captured: Callable[[], Graph | None] = lambda: None

    def new_group(self, group: Group) -> Sequences:
        return Sequences(group)

    @property
    def uses_device(self) -> bool:
        """Whether the job has any tensor on an accelerator."""
        device = self._device
        return device.index is not None or bool(
            device.device and device.device.current() is not None
        )

    def current_stream(self) -> int | None:
        return self._device.current_stream()

    def role_changed(self, group: Group) -> None:
        self._add(RoleChanged(group))

    def group_gone(self, group: Group) -> None:
        self._add(GroupGone(group.name))

    def issue(
        self, request: Request, sequences: Sequences, *, blocking: bool, device: int | None = None
    ) -> Issued:
        """`device` is the index of the one that the call's tensors are on."""
        steps = self._here()
        if not self._recorder.awake:
            self._recorder.wake()
        if request.name in names.TRANSFERS:
            sequence = sequences.next(request)
            if request.name == "recv":
                steps.receives()
        else:
            sequence = sequences.collectives = sequences.collectives + 1
        if sequences.is_shared and steps.open.start is not None:
            steps.open.communicated = True
        parent = None if steps.state is _DECLARED else users_span()
        group, thread = sequences.group, steps.thread
        if request.on_device and steps.drives:
            if device is not None:
                self._device.use(device)
            return self._arrive_on_device(request, group, sequence, thread, blocking, parent)
        is_marked = blocking and self._device.index is not None and not request.on_device
        time = steps.mark() if is_marked else self._now()
        issued = Issued(request, group, sequence, time, thread, blocking, parent)
        self._add(issued)
        return issued

    def capture(
        self, graph: Graph, request: Request, sequences: Sequences, *, blocking: bool
    ) -> Issued:
        """The call goes into a graph. It is followed only to mark the waits for it there."""
        graph.calls.append((request, sequences))
        stream, thread = self._device.current_stream(), self._here().thread
        holds_compute = blocking and stream == graph.stream
        issued = Issued(request, sequences.group, _CAPTURED, 0.0, thread, holds_compute)
        if holds_compute:
            graph.mark()
        elif blocking and stream is not None:
            self._carry(stream, [issued])
        else:
            graph.unawaited[id(issued)] = issued
        return issued

    def replay(self, request: Request, sequences: Sequences) -> Issued:
        """A call that was captured in a graph runs again. No event can be put around it."""
        steps, now = self._here(), self._now()
        steps.open.communicated |= sequences.is_shared and steps.open.start is not None
        issued = Issued(request, sequences.group, sequences.next(request), now, steps.thread)
        self._add(issued)
        self._add(Ended(issued, now, "launch"))
        return issued

    def launched_on_device(self, issued: Issued) -> None:
        """The backend has put the call on a stream."""
        if issued.sequence == _CAPTURED:
            if issued.blocking:
                self._mark_in_graph()
            return
        if (stream := self._side_starts.pop(id(issued), None)) is not None:
            time = self._device.mark_side(stream)
        else:
            time = self._here().mark() if issued.blocking else None
        marked = time is not None and self._device.last_mark >= time
        self._add(Ended(issued, time or self._now(), "device" if marked else "launch"))

    def completed(self, issued: Issued, error: BaseException | None = None) -> None:
        failure = None if error is None else Failure.of(error)
        self._add(Ended(issued, self._now(), "completion", failure))

    def has_no_future(self, issued: Issued) -> None:
        self._add(Unwatched(issued))

    def abandoned(self, issued: Issued) -> None:
        """The job dropped the handle of a call that has no future, so its end will never show."""
        self._add(Ended(issued, issued.time, "launch"))

    def rejected(self, issued: Issued, sequences: Sequences, error: BaseException) -> None:
        """The call raised. If it never reached the backend, the next takes its number."""
        if issued.sequence == _CAPTURED:
            return
        self._side_starts.pop(id(issued), None)
        unsent = issued.request.name not in ("barrier", *names.TRANSFERS)
        if unsent and issued.sequence == sequences.collectives:
            sequences.collectives -= 1
            self._add(Renumbered(issued, 0, issued.request.peer))
        self.completed(issued, error)

    def received_from(self, issued: Issued, sequences: Sequences, peer: int) -> None:
        self._add(Renumbered(issued, sequences.next_transfer("recv", peer), peer))

    def begin_wait(self, calls: Sequence[Issued] = ()) -> Began | None:
        """The job is about to wait for these calls, or for some that we can't name."""
        if self._device.is_capturing_here():
            return self._begin_wait_in_graph(self._device.current_stream(), calls)
        if not self._recorder.awake:
            return None
        steps = self._here()
        if self._device.index is not None and steps.drives:
            stream = self._device.current_stream()
            on_host = bool(calls) and not calls[0].request.on_device
            if stream is not None and stream != self._device.compute_stream and not on_host:
                self._carry(stream, calls)  # compute goes on, until it waits for that stream
                return None
        wait = Began("wait", "wait", steps.mark(), steps.thread, calls=tuple(calls))
        self._add(wait)
        return wait

    def end_wait(self, wait: Began | None, error: BaseException | None = None) -> None:
        if wait is not None and wait.time == _CAPTURED:
            self._mark_in_graph()
        elif wait is not None:
            failure = None if error is None else Failure.of(error)
            self._add(Finished(wait, self._here().mark(), failure))

    def waited_unseen(self) -> None:
        """The compute stream waited where no mark could be put, so this step's own time is unknown."""
        if graph := self.being_captured():
            graph.marks = None
            return
        now = self._now()
        self._add(Spent("unmeasured", "unmarked_wait", now, now, self._here().thread))

    # FSDP and others communicate on side streams, and later make compute wait for those streams.

    @property
    def has_side_calls(self) -> bool:
        return bool(self._carried)

    def carried_by(self, stream: int | None) -> tuple[Issued, ...]:
        """The calls that an event recorded on this stream now would follow. None is every stream."""
        if stream is None:
            each = tuple(self._carried.values())
            return tuple({key: c for calls in each for key, c in calls.copy().items()}.values())
        return tuple(self._carried[stream].values())

    def begin_stream_wait(self, stream: int | None, calls: Sequence[Issued]) -> Began | None:
        """`stream` is about to wait for these calls. None is the host, which holds up compute too."""
        steps = self._here()
        if self._device.is_capturing_here():
            return self._begin_wait_in_graph(stream, calls)
        if not steps.drives:
            return None
        if stream is not None and stream != self._device.compute_stream:
            self._carry(stream, calls)
            return None
        if not (calls := self._take_carried(calls)):
            return None  # compute has waited for them before
        wait = Began("wait", "wait", steps.mark(), steps.thread, calls=calls)
        self._add(wait)
        return wait

    def _begin_wait_in_graph(self, stream: int | None, calls: Sequence[Issued]) -> Began | None:
        if stream is None or (graph := self.being_captured()) is None:
            return None
        fresh = [call for call in calls if graph.unawaited.pop(id(call), None) is not None]
        if stream != graph.stream:
            self._carry(stream, calls)
        elif self._take_carried(calls) or fresh:
            graph.mark()
            return Began("wait", "wait", _CAPTURED, self._here().thread)
        return None

    def _mark_in_graph(self) -> None:
        if graph := self.being_captured():
            graph.mark()

    def _arrive_on_device(
        self,
        request: Request,
        group: Group,
        sequence: int,
        thread: Thread,
        blocking: bool,
        parent: SpanContext | None,
    ) -> Issued:
        device, stream, mark = self._device, self._device.current_stream(), None
        timed = self._recorder.settings.times_overlapped_calls(self._numbering.number)
        blocks_side_stream = blocking and stream not in (None, device.compute_stream)
        if stream == device.compute_stream and (blocking or timed):
            mark = device.mark()
        elif blocks_side_stream and timed and stream is not None:
            mark = device.mark_side(stream)
        time, blocking = mark or self._now(), blocking and not blocks_side_stream
        is_the_users = request.origin == "other" and self._here().phases.current is None
        place = places.of_caller() if is_the_users else None
        issued = Issued(request, group, sequence, time, thread, blocking, parent, place)
        if blocks_side_stream and stream is not None:
            self._carry(stream, [issued])
            if mark is not None:
                self._side_starts[id(issued)] = stream
        self._add(issued)
        return issued

    def _carry(self, stream: int, calls: Sequence[Issued]) -> None:
        carried = self._carried[stream]
        for call in calls:
            carried[id(call)] = call
        while len(carried) > _MOST_UNAWAITED:
            carried.pop(next(iter(carried.copy())), None)

    def _take_carried(self, calls: Sequence[Issued]) -> tuple[Issued, ...]:
        found = {}
        for carried in tuple(self._carried.values()):
            for call in calls if carried else ():
                if carried.pop(id(call), None) is not None:
                    found[id(call)] = call
        return tuple(found.values())
