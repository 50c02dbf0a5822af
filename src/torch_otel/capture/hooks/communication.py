"""What instrumentors of a communication library report: groups, calls and the job's waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

from torch_otel.capture.hooks.captured import Graph
from torch_otel.capture.hooks.sequences import Sequences
from torch_otel.capture.hooks.unawaited import BACKENDS_STREAM, LET_GO, Unawaited
from torch_otel.capture.recorder import Recorder, users_span
from torch_otel.capture.steps.machine import DECLARED, StepMachine
from torch_otel.capture.steps.threads import Threads
from torch_otel.capture.system import places
from torch_otel.model import names
from torch_otel.model.records import Failure, Group, GroupGone, Request, RoleChanged, RunNotes
from torch_otel.model.sites import (
    Began,
    CallSite,
    Ended,
    Issued,
    Parent,
    Renumbered,
    Unwatched,
    WorkSite,
)

_UNSEEN = "futures, or another way to wait for its collectives"
_COMPLETED_AT = attrgetter("completed_at")
_CAPTURED = -1
"""The number of a call, and the time of a wait, that only goes into a graph."""


class Communication:
    """Records calls and waits. Any thread may call it, a backend's own too.

    On a device, a wait is marked on the compute stream just before and just after the job makes
    that stream wait. Nothing here touches the backend's own streams, events or futures.
    """

    def __init__(self, recorder: Recorder, threads: Threads) -> None:
        self._recorder, self._device, self._add = recorder, recorder.device, recorder.add
        self._now, self._write = recorder.clock.now, recorder.tape.write
        self._local = threads.local
        recorder.after_step_on_device = self._look_for_unseen_waits
        self._here, self._numbering = threads.here, threads.numbering
        self.unawaited = Unawaited()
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
        steps = self._local.steps or self._here()
        if not self._recorder.awake:
            self._recorder.wake()
        if request.name in names.TRANSFERS:
            sequence = sequences.next(request)
            if request.name == "recv":
                steps.receives()
        else:
            sequence = sequences.collectives = sequences.collectives + 1
        if (in_step := steps.open.start is not None) and sequences.is_shared:
            steps.open.communicated = True
        in_step = steps.state is DECLARED or (in_step and self._numbering.thread is steps.thread)
        parent = None if in_step else users_span()
        if request.on_device and steps.drives:
            if device is not None and device != self._device.index:
                self._device.use(device)
            return self._arrive_on_device(
                steps, request, sequences.group, sequence, blocking, parent
            )
        if request.on_device:
            site = steps.sites[CallSite, request, sequences.group, blocking, parent, "launch"]
            time = self._now()
        else:
            site = steps.sites[CallSite, request, sequences.group, blocking, parent]
            time = steps.mark() if blocking and self._device.index is not None else self._now()
        self._write(site, time, 0.0, sequence)
        return Issued(site, time, sequence)

    def capture(
        self, graph: Graph, request: Request, sequences: Sequences, *, blocking: bool
    ) -> Issued:
        """The call goes into a graph. It is followed only to mark the waits for it there."""
        graph.calls.append((request, sequences))
        stream, thread = self._device.current_stream(), self._here().thread
        holds_compute = blocking and stream == graph.stream
        issued = Issued(CallSite(thread, request, sequences.group, holds_compute), 0.0, _CAPTURED)
        if holds_compute:
            graph.mark()
        elif blocking and stream is not None:
            self.unawaited.add(stream, [issued])
        else:
            graph.unawaited[id(issued)] = issued
        return issued

    def replay(self, request: Request, sequences: Sequences) -> Issued:
        """A call that was captured in a graph runs again. No event can be put around it."""
        steps, now = self._here(), self._now()
        steps.open.communicated |= sequences.is_shared and steps.open.start is not None
        site = steps.sites[CallSite, request, sequences.group, False, None, "launch"]
        issued = Issued(site, now, sequences.next(request))
        self._write(site, now, 0.0, issued.sequence)
        self._write(site, now, now, issued.sequence)
        return issued

    def launched_on_device(self, issued: Issued) -> None:
        """The backend has put the call on a stream."""
        if issued.sequence == _CAPTURED:
            if issued.site.blocking:
                self._mark_in_graph()
            return
        site, time = issued.site, None
        if site.blocking:
            time = (self._local.steps or self._here()).mark()
        elif site.timing == "device":
            time = self._device.mark_side(self._side_starts.pop(id(issued)))
        timing = "device" if time is not None and self._device.last_mark >= time else "launch"
        if timing == site.timing:
            self._write(site, time or self._now(), issued.time, issued.sequence)
        else:
            self._add(Ended(issued, time or self._now(), timing))

    def completed(self, issued: Issued, error: BaseException | None = None) -> None:
        if error is None:
            now = issued.completed_at = self._now()
            self._write(issued.site, now, issued.time, issued.sequence)
        else:
            self._add(Ended(issued, self._now(), failure=Failure.of(error)))

    def has_no_future(self, issued: Issued) -> None:
        self._add(Unwatched(issued))

    def abandoned(self, issued: Issued) -> None:
        """The job dropped the handle of a call that has no future, so its end will never show."""
        if issued.site.request.on_device:
            self.unawaited.let_go(issued)
        else:
            self._add(Ended(issued, issued.time, "launch"))

    def rejected(self, issued: Issued, sequences: Sequences, error: BaseException) -> None:
        """The call raised. If it never reached the backend, the next takes its number."""
        if issued.sequence == _CAPTURED:
            return
        self._side_starts.pop(id(issued), None)
        unsent = issued.site.request.name not in ("barrier", *names.TRANSFERS)
        if unsent and issued.sequence == sequences.collectives:
            sequences.collectives -= 1
            self._add(Renumbered(issued, 0, issued.site.request.peer))
        self.completed(issued, error)

    def received_from(self, issued: Issued, sequences: Sequences, peer: int) -> None:
        self._add(Renumbered(issued, sequences.next_transfer("recv", peer), peer))

    def begin_wait(self, calls: Sequence[Issued] = ()) -> Began | None:
        """The job is about to wait for these calls, or for some that we can't name."""
        if self._device.captures and self._device.is_capturing_here():
            return self._begin_wait_in_graph(self._device.current_stream(), calls)
        if not self._recorder.awake:
            return None
        steps = self._here()
        if self._device.index is not None and (not calls or calls[0].site.request.on_device):
            stream, unawaited = self._device.current_stream(), self.unawaited
            is_aside = stream != self._device.compute_stream
            if not steps.drives:  # on the compute stream, its wait holds up training unseen
                unawaited.take(calls if is_aside else ())
            elif stream is not None and is_aside:
                unawaited.add(stream, calls)  # compute goes on, until it waits for that stream
                return None
            else:  # one that we can't name may be for any of them
                unawaited.take(calls or (*unawaited.on(BACKENDS_STREAM), *unawaited.on(LET_GO)))
        return steps.phases.begin_other("wait", "wait", steps.mark(), calls)

    def end_wait(self, wait: Began | None, error: BaseException | None = None) -> None:
        if wait is not None and wait.time == _CAPTURED:
            self._mark_in_graph()
        elif wait is not None:
            end = self._here().mark()
            # DDP copies gradients out before its wait returns. On the host we know when that began.
            if wait.calls and error is None and all(ends := list(map(_COMPLETED_AT, wait.calls))):
                end = min(max(wait.time, *ends), end)
            self._recorder.tape.finish(wait, end, error)

    def waited_unseen(self) -> None:
        """The compute stream waited where no mark could be put, so this step's own time is unknown."""
        if graph := self.being_captured():
            graph.marks = None
            return
        now = self._now()
        self._here().phases.note("unmeasured", "unmarked_wait", now, now)

    def _look_for_unseen_waits(self, steps: int) -> None:
        if self.unawaited.by_stream and self.unawaited.keep_being_left(self._now(), steps):
            self._add(RunNotes({names.RUN_UNSEEN_COMMUNICATION: _UNSEEN}))
            self._recorder.after_step_on_device = lambda steps: None

    def begin_stream_wait(self, stream: int | None, calls: Sequence[Issued]) -> Began | None:
        """`stream` is about to wait for these calls. None is the host, which holds up compute too."""
        steps = self._here()
        if self._device.is_capturing_here():
            return self._begin_wait_in_graph(stream, calls)
        if not steps.drives:
            return None
        if stream is not None and stream != self._device.compute_stream:
            self.unawaited.add(stream, calls)
            return None
        if not (calls := self.unawaited.take(calls)):
            return None  # compute has waited for them before
        return steps.phases.begin_other("wait", "wait", steps.mark(), calls)

    def _begin_wait_in_graph(self, stream: int | None, calls: Sequence[Issued]) -> Began | None:
        if stream is None or (graph := self.being_captured()) is None:
            return None
        fresh = [call for call in calls if graph.unawaited.pop(id(call), None) is not None]
        if stream != graph.stream:
            self.unawaited.add(stream, calls)
        elif self.unawaited.take(calls) or fresh:
            graph.mark()
            return Began(WorkSite(self._here().thread, "wait", "wait"), _CAPTURED)
        return None

    def _mark_in_graph(self) -> None:
        if graph := self.being_captured():
            graph.mark()

    def _arrive_on_device(
        self,
        steps: StepMachine,
        request: Request,
        group: Group,
        sequence: int,
        blocking: bool,
        parent: Parent | None,
    ) -> Issued:
        device, stream, mark = self._device, self._device.current_stream(), None
        is_the_users = request.origin == "other" and steps.phases.current is None
        place = places.of_caller(own_frames=3) if is_the_users else None
        side_stream = stream if blocking and stream != device.compute_stream else None
        if blocking and side_stream is None:
            mark = device.mark()
        elif self._recorder.settings.times_overlapped_calls(self._numbering.number):
            if side_stream is not None:
                mark = device.mark_side(side_stream)
            elif stream == device.compute_stream:
                mark = device.mark()
        time = mark or self._now()
        timing = "device" if blocking and device.last_mark >= time else "launch"
        holds_compute = blocking and side_stream is None
        site = steps.sites[CallSite, request, group, holds_compute, parent, timing, place]
        self._write(site, time, 0.0, sequence)
        issued = Issued(site, time, sequence)
        if side_stream is not None:
            self.unawaited.add(side_stream, [issued])
            if timing == "device":
                self._side_starts[id(issued)] = side_stream
        elif not blocking and request.origin == "other":
            self.unawaited.add(BACKENDS_STREAM, [issued])
        return issued
