"""Applies the tape's entries one by one to what our thread knows of the rank."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_otel.capture.guard import report_fault
from torch_otel.model import names, records, sites
from torch_otel.model.records import Attributes, Failure, Thread
from torch_otel.model.sites import (
    CallSite,
    Entries,
    FetchSite,
    Issued,
    PositionSite,
    SpentSite,
    WorkSite,
)
from torch_otel.process.calls.tracking import Calls, key_of
from torch_otel.process.metrics.series import Totals
from torch_otel.process.observations import Observations
from torch_otel.process.steps.activities import INTERRUPTION_OF
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.interruptions import Interruptions
from torch_otel.process.steps.recent_work import Trail
from torch_otel.process.steps.timeline import Timeline
from torch_otel.process.work import Position, Span, Work

_MOST_THREADS = 64
_MOST_LOADERS = 4
_MOST_SEGMENTS = 256
_MOST_RUNNING = 1024
_MOST_FETCHES = 512
_MOST_COLLECTIONS = 32_768


class Pause(NamedTuple):
    """The process was suspended, or else idle."""

    start: float
    end: float
    is_idle: bool


class Fetched(NamedTuple):
    """A wait for training data."""

    start: float
    end: float
    site: FetchSite
    step_since: float | None
    """Where its step began sooner, with a receive."""


class RankState:
    """All that is known of the rank, built from the tape alone. Only our thread uses it."""

    def __init__(self, *, device_timing: bool = True, with_code: bool = True) -> None:
        self.totals, self.timeline, self.device = Totals(), Timeline(), DeviceTimes()
        self.calls = Calls(self.totals, self.device)
        self.interruptions = Interruptions(with_code=with_code)
        self.trail, self.observations = Trail(), Observations(with_code=with_code)
        self.loader_workers: deque[Sequence[int]] = deque(maxlen=_MOST_LOADERS)
        """The process ids of each of the latest loaders."""
        self.training_workers: deque[Sequence[int]] = deque(maxlen=_MOST_LOADERS)
        """The same for those that are known to feed training."""
        self.prefetching: dict[int, float] = {}
        """By thread, the seconds that it has spent making batches."""
        self.segments: deque[int] = deque(maxlen=_MOST_SEGMENTS)
        """The steps that begin one, apart from the first."""
        self.pauses: deque[Pause] = deque(maxlen=_MOST_THREADS)
        """Those that no step has accounted for."""
        self.collections: deque[Span] = deque()
        """Of garbage, likewise."""
        self.idle_since: float | None = None
        """Set while the driving thread is known to have left its training loop."""
        self.resumed_at = 0.0
        self.position = Position()
        self.running: dict[tuple[WorkSite, float], Work] = {}
        """What has begun and not finished, oldest first, by its site and start."""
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
        self._readers: dict[type, Callable[[Any, float, float, Any], object]] = {
            CallSite: self._call,
            WorkSite: self._work,
            SpentSite: self._spent,
            FetchSite: self._fetched,
            PositionSite: self._moved,
            str: lambda site, time, since, record: self._handlers[type(record)](record),
        }
        self._handlers: dict[type, Callable[[Any], object]] = {
            sites.Ended: self._ended,
            sites.Unwatched: lambda record: self.calls.has_no_future(record.issued),
            sites.Renumbered: self.calls.renumber,
            sites.Finished: self._finished,
            sites.Overflowed: self._overflowed,
            records.RoleChanged: lambda record: self.calls.layout.note(record.group),
            records.GroupGone: lambda record: self.calls.groups.pop(record.name, None),
            records.Collected: self._collected,
            records.Sign: lambda record: self.trail.saw_sign(record.of),
            records.LoaderWorkers: self._workers_started,
            records.Prefetched: self._prefetched,
            records.SegmentBegan: lambda record: self.segments.append(record.number),
            records.Alive: lambda record: self.note_progress(record.thread, record.time),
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
        if self.position.start is None and self.fetches and self.fetches[0].site.epoch is not None:
            return self.fetches[0].step_since or self.fetches[0].start
        return self.position.start

    def take(self, entries: Entries) -> None:
        readers, values = self._readers, iter(entries)
        for site, time, since, detail in zip(values, values, values, values, strict=True):
            try:
                readers[type(site)](site, time, since, detail)
            except Exception:  # one bad entry must cost only itself
                report_fault("state.RankState.take")

    def note_progress(self, thread: Thread, time: float) -> None:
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

    def _call(self, site: CallSite, time: float, since: float, sequence: int) -> None:
        request, thread = site.request, site.thread
        self.note_progress(thread, time)
        if since:
            self.calls.end((site, since, sequence), time, site.timing)
            return
        is_marked = request.on_device and self._is_marked(thread)
        self.timeline.open.append(self.calls.issue(site, time, sequence, marked=is_marked))
        if thread is self.position.thread:
            self.trail.issued(request.name, request.origin, request.detail)

    def _ended(self, record: sites.Ended) -> None:
        self.calls.end(key_of(record.issued), record.time, record.timing, record.failure)
        if record.failure is None:
            self.note_progress(record.issued.site.thread, record.time)

    def _work(self, site: WorkSite, time: float, since: float, calls: Sequence[Issued]) -> None:
        if since:
            self._end_work(site, since, time)
            return
        work = Work(site.kind, site.name, time, 0.0, site.thread, site.parent)
        if site.attributes:
            work.attributes = dict(site.attributes)
        if len(self.running) >= _MOST_RUNNING:  # their threads died, or a hook has a fault
            del self.running[next(iter(self.running))]
        self.running[site, time] = work
        self.timeline.open.append(work)
        self.note_progress(site.thread, time)
        if site.thread is self.position.thread:
            self.trail.began(site.kind, site.name)
        if site.kind == "phase":
            return
        if site.name == names.NEW_GROUP:
            self.trail.began_group(work.attributes or {})
        work.calls = self.calls.find(calls or ())
        for call in work.calls:
            call.awaited = True
        on_device = site.kind == "replay" or any(c.request.on_device for c in work.calls)
        if on_device and self._is_marked(site.thread):
            self.calls.hold(work)

    def _end_work(
        self, site: WorkSite, start: float, end: float, failure: Failure | None = None
    ) -> Work | None:
        if (work := self.running.pop((site, start), None)) is None:
            return None
        work.end = end
        if failure:
            work.failure = failure
            self._end_waits_inside(work)
        else:
            self.note_progress(work.thread, end)
            if work.thread is self.position.thread:
                self.trail.finished(work.kind, work.name)
        if work.kind == "wait":
            self.calls.wait_ended(work)
            work.failure = None  # its calls carry it
        return work

    def _finished(self, record: sites.Finished) -> None:
        work = self._end_work(record.began.site, record.began.time, record.time, record.failure)
        if work is None or work.kind != "operation":
            return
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
        for key, work in list(self.running.items()):
            if work.kind == "wait" and work.thread is failed.thread and work.start >= failed.start:
                work.end = failed.end
                del self.running[key]

    def _overflowed(self, record: sites.Overflowed) -> None:
        """The ends of what was under way may be among the missing entries."""
        self.running.clear()
        self.fetches.clear()
        self.calls.forget_unfinished()
        self.timeline.skip()
        self.trail.forget_usual_step()

    def _spent(self, site: SpentSite, end: float, start: float, _: None) -> None:
        work = Work(site.kind, site.name, start, end, site.thread)
        self.timeline.open.append(work)
        if site.name == "data" and site.thread is self.position.thread:
            self.fetches.clear()
            work.written = end <= self.fetches_written_until  # with a stall, as unclaimed
        self.note_progress(site.thread, end)

    def _fetched(
        self, site: FetchSite, end: float, start: float, detail: tuple[int, float | None]
    ) -> None:
        self.note_progress(site.thread, end)
        if site.thread is not self.driver:
            return
        given, step_since = detail
        if site.epoch is not None:
            self.trail.fetched(site.epoch, given, site.at_end)
        if site.for_training:
            self.fetches.append(Fetched(start, end, site, step_since))
        else:
            self.fetches.clear()

    def _collected(self, record: records.Collected) -> None:
        if len(self.collections) >= _MOST_COLLECTIONS:  # in a step with no end, or in no step
            (start, end), (later, last) = self.collections.popleft(), self.collections.popleft()
            self.collections.appendleft((later - (end - start), last))
        self.collections.append((record.start, record.end))

    def _workers_started(self, record: records.LoaderWorkers) -> None:
        (self.training_workers if record.trains else self.loader_workers).append(record.pids)

    def _prefetched(self, record: records.Prefetched) -> None:
        if len(self.prefetching) >= _MOST_THREADS:
            self.prefetching.clear()
        self.prefetching[record.thread_id] = (
            self.prefetching.get(record.thread_id, 0) + record.seconds
        )

    def _withdrawn(self, record: records.Withdrawn) -> None:
        self.timeline.withdraw()
        self.segments.clear()

    def _moved(self, site: PositionSite, start: float, _: float, number: int) -> None:
        self.position = Position(site.driver, number, start or None, site.global_offset)

    def _step_ended(self, record: records.StepEnded) -> None:
        self.timeline.add_step(record)
        if not record.failure:
            self.trail.step_ended(record.number, extends=record.extends, joined=record.joined)
        self.position = Position(record.thread, record.number + 1, None, record.global_offset)
        self.fetches.clear()
        self.note_progress(record.thread, record.end)

    def _amended(self, record: records.Amendment) -> None:
        if not self.timeline.amend(record) and record.ended:
            self.late_items.append(record)

    def _reached(self, record: records.Reached) -> None:
        self.device.add(record)
        if record.marks:
            self.device_active_at = self.device.place(self.device.reached)

    def _probed(self, record: records.Probed) -> None:
        self.probed = record

    def _left_world(self, record: records.LeftWorld) -> None:
        self.left_world_at, self.trail.left_at = record.time, record.place
