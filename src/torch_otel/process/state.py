"""Applies the job's records, in order, to what our thread knows of the rank."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_otel.capture.guard import report_fault
from torch_otel.model import names, records
from torch_otel.model.records import Attributes, Fetched, Position, Record, Thread
from torch_otel.process.calls.tracking import Calls
from torch_otel.process.metrics.series import Totals
from torch_otel.process.observations import Observations
from torch_otel.process.steps.activities import INTERRUPTION_OF
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.interruptions import Interruptions
from torch_otel.process.steps.recent_work import Trail
from torch_otel.process.steps.timeline import Timeline
from torch_otel.process.work import Burst, Work

_MOST_THREADS = 64
_MOST_LOADERS = 4
_MOST_SEGMENTS = 256
_MOST_RUNNING = 1024
_MOST_FETCHES = 512


class Pause(NamedTuple):
    """The process was suspended, or else idle."""

    start: float
    end: float
    is_idle: bool


class RankState:
    """All that is known of the rank, built from records alone. Only our thread uses it."""

    def __init__(self, *, device_timing: bool = True, with_code: bool = True) -> None:
        self.totals, self.timeline, self.device = Totals(), Timeline(), DeviceTimes()
        self.calls = Calls(self.totals, self.device)
        self.interruptions = Interruptions(with_code=with_code)
        self.trail, self.observations = Trail(), Observations(with_code=with_code)
        self.loader_workers: deque[Sequence[int]] = deque(maxlen=_MOST_LOADERS)
        """The process ids of each of the latest loaders."""
        self.prefetching: dict[int, float] = {}
        """By thread, the seconds that it has spent making batches."""
        self.segments: deque[int] = deque(maxlen=_MOST_SEGMENTS)
        """The steps that begin one, apart from the first."""
        self.pauses: deque[Pause] = deque(maxlen=_MOST_THREADS)
        """Those that no step has accounted for."""
        self.idle_since: float | None = None
        """Set while the driving thread is known to have left its training loop."""
        self.resumed_at = 0.0
        self.position = Position()
        self.running: dict[int, tuple[records.Began, Work]] = {}
        """What has begun and not finished, oldest first, by the address of its record."""
        self.fetches: deque[Fetched] = deque(maxlen=_MOST_FETCHES)
        """The latest unbroken run of waits for training data that no step has claimed."""
        self.fetches_written_until = 0.0
        self.active_at: dict[Thread, float] = {}
        """When each thread last made progress."""
        self.device_active_at = 0.0
        self.probed: records.Probed | None = None
        self.left_world_at = 0.0
        self.facts: Attributes = {}
        self.run_notes: Attributes = {}
        self.ended_epochs: list[records.EpochEnded] = []
        self.late_items: list[records.Amendment] = []
        """Those for steps that have been exported."""
        self._device_timing = device_timing
        self._first_thread: Thread | None = None
        self._handlers: dict[type, Callable[[Any], object]] = {
            records.Issued: self._issued,
            records.Ended: self._ended,
            records.Unwatched: lambda record: self.calls.has_no_future(record.issued),
            records.Renumbered: self.calls.renumber,
            records.RoleChanged: lambda record: self.calls.layout.note(record.group),
            records.GroupGone: lambda record: self.calls.groups.pop(record.name, None),
            records.Began: self._began,
            records.Finished: self._finished,
            records.Spent: self._spent,
            records.Fetched: self._fetched,
            records.Sign: lambda record: self.trail.saw_sign(record.of),
            records.LoaderWorkers: lambda record: self.loader_workers.append(record.pids),
            records.Prefetched: self._prefetched,
            records.SegmentBegan: lambda record: self.segments.append(record.number),
            records.Alive: lambda record: self._note_progress(record.thread, record.time),
            records.Position: self._moved,
            records.StepEnded: self._step_ended,
            records.Amendment: self._amended,
            records.Withdrawn: self._withdrawn,
            records.EpochEnded: self.ended_epochs.append,
            records.Reached: self._reached,
            records.Probed: self._probed,
            records.Measured: self.totals.add_measured,
            records.Facts: lambda record: self.facts.update(record.attributes),
            records.RunNotes: lambda record: self.run_notes.update(record.attributes),
            records.Observed: self.observations.add,
            records.LeftWorld: self._left_world,
        }

    @property
    def driver(self) -> Thread | None:
        """The thread that drives the steps. Until one does: the main thread, or else the first."""
        if self.position.thread is not None:
            return self.position.thread
        return next((thread for thread in self.active_at if thread.is_main), self._first_thread)

    @property
    def step_start(self) -> float | None:
        """When the step under way began, if anything shows that one has."""
        if self.position.start is None and self.fetches and self.fetches[0].epoch is not None:
            return self.fetches[0].step_since or self.fetches[0].start
        return self.position.start

    def take(self, inbox: deque[Record]) -> None:
        tape = [inbox.popleft() for _ in range(len(inbox))]
        handlers, at = self._handlers, 0
        while at < len(tape):
            record, at = tape[at], at + 1
            try:
                if type(record) is records.Issued and (burst := Burst.at(tape, at - 1)):
                    at += 2 * len(burst.issued) - 1
                    self._burst(burst)
                else:
                    handlers[type(record)](record)
            except Exception:  # one bad record must cost only itself
                report_fault("state.RankState.take")
        self.calls.add_to_totals()

    def _burst(self, burst: Burst) -> None:
        self.timeline.add_burst(burst)
        self.calls.add_burst(burst)
        for issued in burst.issued if burst.thread is self.position.thread else ():
            self.trail.issued(burst.name, issued.request.origin, issued.request.detail)
        self._note_progress(burst.thread, burst.start)
        self._note_progress(burst.thread, burst.end)

    def _note_progress(self, thread: Thread, time: float) -> None:
        if self.idle_since is not None and thread is self.position.thread:
            self.pauses.append(Pause(self.idle_since, time, is_idle=True))
            self.idle_since = None
        active_at = self.active_at
        if (last := active_at.get(thread)) is None:
            self._first_thread = self._first_thread or thread
            if len(active_at) >= _MOST_THREADS:
                others = (each for each in active_at if each is not self.driver)
                del active_at[min(others, key=active_at.__getitem__)]
            active_at[thread] = time
        elif time > last:
            active_at[thread] = time

    def _is_marked(self, thread: Thread) -> bool:
        return self._device_timing and self.position.thread in (None, thread)

    def _issued(self, record: records.Issued) -> None:
        request, thread = record.request, record.thread
        call = self.calls.issue(record, marked=request.on_device and self._is_marked(thread))
        self.timeline.open.append(call)
        if thread is self.position.thread:
            self.trail.issued(call.name, request.origin, request.detail)
        self._note_progress(thread, call.start)

    def _ended(self, record: records.Ended) -> None:
        self.calls.end(record)
        if record.failure is None:
            self._note_progress(record.issued.thread, record.time)

    def _began(self, record: records.Began) -> None:
        work = Work(record.kind, record.name, record.time, 0.0, record.thread)
        if len(self.running) >= _MOST_RUNNING:  # their threads died, or a hook has a fault
            del self.running[next(iter(self.running))]
        self.running[id(record)] = record, work
        self.timeline.open.append(work)
        self._note_progress(record.thread, record.time)
        if record.thread is self.position.thread:
            self.trail.began(record.kind, record.name)
        if record.kind == "phase":
            if record.attributes:
                work.attributes = record.attributes
            return
        if record.name == names.NEW_GROUP:
            self.trail.began_group(record.attributes or {})
        work.attributes, work.parent = record.attributes, record.parent
        work.calls = self.calls.find(record.calls)
        for call in work.calls:
            call.awaited = True
        on_device = record.kind == "replay" or any(c.request.on_device for c in work.calls)
        if on_device and self._is_marked(record.thread):
            self.calls.hold(work)

    def _finished(self, record: records.Finished) -> None:
        if (running := self.running.pop(id(record.began), None)) is None:
            return
        work = running[1]
        work.end = record.time
        if record.failure:
            work.failure = record.failure
            self._end_waits_inside(work)
        else:
            self._note_progress(work.thread, record.time)
            if work.thread is self.position.thread:
                self.trail.finished(work.kind, work.name)
        if work.kind == "wait":
            self.calls.wait_ended(work)
            work.failure = None  # its calls carry it
        elif work.kind == "operation":
            work.attributes = {**(work.attributes or {}), **(record.attributes or {})}
            work.events = record.events
            work.omitted_events_attribute = record.omitted_events_attribute
            if work.name == names.COMPILE:
                self.totals.add_compilation(work.end - work.start)
            if work.name in INTERRUPTION_OF and self.timeline.last:
                self.interruptions.add(work, in_background=work.thread is not self.driver)
            if work.thread is self.position.thread and self.position.start is None:
                self.fetches.clear()  # the next step starts after it

    def _end_waits_inside(self, failed: Work) -> None:
        """When DDP's wait at the end of backward raises, nothing reports that it is over."""
        for key, (_, work) in list(self.running.items()):
            if work.kind == "wait" and work.thread is failed.thread and work.start >= failed.start:
                work.end = failed.end
                del self.running[key]

    def _spent(self, record: records.Spent) -> None:
        work = Work(record.kind, record.name, record.start, record.end, record.thread)
        self.timeline.open.append(work)
        if record.name == "data" and record.thread is self.position.thread:
            self.fetches.clear()
            work.written = record.end <= self.fetches_written_until  # with a stall, as unclaimed
        if record.kind != "gc":
            self._note_progress(record.thread, record.end)

    def _fetched(self, record: Fetched) -> None:
        self._note_progress(record.thread, record.end)
        if record.thread is not self.driver:
            return
        if record.epoch is not None:
            self.trail.fetched(record.epoch, record.given, record.at_end)
        if record.for_training:
            self.fetches.append(record)
        else:
            self.fetches.clear()

    def _prefetched(self, record: records.Prefetched) -> None:
        if len(self.prefetching) >= _MOST_THREADS:
            self.prefetching.clear()
        self.prefetching[record.thread_id] = (
            self.prefetching.get(record.thread_id, 0) + record.seconds
        )

    def _withdrawn(self, record: records.Withdrawn) -> None:
        self.timeline.withdraw()
        self.segments.clear()

    def _moved(self, record: Position) -> None:
        self.position = record

    def _step_ended(self, record: records.StepEnded) -> None:
        self.timeline.add_step(record)
        if not record.failure:
            self.trail.step_ended(record.number, extends=record.extends, joined=record.joined)
        self.position = Position(record.thread, record.number + 1, None, record.global_offset)
        self.fetches.clear()
        self._note_progress(record.thread, record.end)

    def _amended(self, record: records.Amendment) -> None:
        if not self.timeline.amend(record) and record.ended:
            self.late_items.append(record)

    def _reached(self, record: records.Reached) -> None:
        self.device.add(record)
        self.calls.device_moved()
        if record.marks:
            self.device_active_at = self.device.place(self.device.reached)

    def _probed(self, record: records.Probed) -> None:
        self.probed = record

    def _left_world(self, record: records.LeftWorld) -> None:
        self.left_world_at, self.trail.left_at = record.time, record.place
