"""Times on an accelerator, from events that are recorded on its streams and never waited for.

A mark is an event together with the host time at which it was recorded. Records carry only that
host time. When the device has passed the event, a `Reached` record gives our thread its own time.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from torch_otel.capture import guard
from torch_otel.capture.device.alignment import ClockAlignment
from torch_otel.capture.guard import guarded
from torch_otel.model.clock import Clock
from torch_otel.model.records import Memory, Probed, Reached, Record

MOST_EVENTS = 65_536
"""Enough for a host that is ten steps ahead with 3,000 waits in each."""
_READ_EVERY_MARKS = 1024
_READ_EVERY_S = 1.0
_MEMORY_EVERY_S = 1.0
_CAPTURE_WAIT_S = 2.0

Event = object


class Device(Protocol):
    """What an instrumentor tells us of the accelerator. A stream is an opaque number.

    No call may create a context or wait for the device.
    """

    def current(self) -> int | None:
        """This thread's device, or None if the job has no context on it."""

    def has_context(self, index: int) -> bool: ...
    def selected(self, index: int) -> contextlib.AbstractContextManager[object]:
        """Makes a device current for a while. A query could make a context on the current one."""

    def adopt(self, index: int) -> bool:
        """Makes it a thread of ours' device for good. False if queries there would keep the GIL."""

    def capturing(self) -> bool:
        """Whether this thread's current stream is being captured into a graph."""

    def default_stream(self, index: int) -> int: ...
    def current_stream(self, index: int) -> int: ...
    def is_busy(self, index: int, stream: int) -> bool: ...
    def event(self) -> Event: ...
    def has_passed(self, event: Event) -> bool: ...

    def seconds_between(self, passed: Event, other: Event) -> float | None:
        """None if the device has not passed the other."""

    def record(self, event: Event, index: int, stream: int) -> None: ...
    def make(self, event: Event, index: int, stream: int) -> None:
        """Has the driver create it, if it has never been recorded."""

    def memory(self, index: int) -> Memory: ...


class DeviceClock:
    """Makes marks for the training thread, and for autograd's thread while that stands in for it.

    Those threads also read the events that have been passed. Any other thread does so only to
    flush, or through `probe` once the rank has stalled. No event is touched while any thread
    captures a graph, since that would spoil the capture.
    """

    def __init__(self, clock: Clock, add: Callable[[Record], None], *, enabled: bool) -> None:
        self.device: Device | None = None
        self.index: int | None = None
        """The device that the job's tensors are on."""
        self.compute_stream = 0
        self.captures = 0
        """How many graphs are being captured, on any thread."""
        self.missed = 0
        """How many marks could not be made. A step with any is not timed on the device."""
        self.last_mark = 0.0
        self.memory: Memory | None = None
        self.on_use: list[Callable[[int], object]] = []
        """Each is called with the device's index when that becomes known, or changes."""
        self._now, self._add, self._enabled = clock.now, add, enabled
        self._trains_on_index = False
        self._created = 0
        self._free: list[Event] = []
        self._pending: deque[tuple[float, Event]] = deque()
        self._side_pending: deque[tuple[float, Event]] = deque()
        self._anchor: Event | None = None
        """The last event that was read. Each is measured from the one before, because the driver
        gives milliseconds in 32 bits, which would lose precision over hours."""
        self._anchor_time = 0.0
        self._alignment = ClockAlignment()
        self._unread = 0
        self._read_at = self._memory_read_at = float("-inf")
        self._recording = threading.RLock()  # a signal handler may save a checkpoint
        self._reading = threading.Lock()

    @property
    def is_behind(self) -> bool:
        """Whether some mark on the compute stream has not been read."""
        return bool(self._pending)

    def use(self, index: int, *, trains: bool = False) -> None:
        """The job has a tensor on this device. The first one seen decides, until a loss does."""
        if self.device is None or self._trains_on_index or not (trains or self.index is None):
            return
        if index != self.index:
            if not self.device.has_context(index):  # a fake tensor, or another kind of device
                return
            with self._recording:
                self._free, self._created, self._anchor = [], 0, None
                self._pending, self._side_pending = deque(), deque()
                self.index, self.compute_stream = index, self.device.default_stream(index)
            for callback in self.on_use:
                callback(index)
        self._trains_on_index = trains

    def current_stream(self) -> int | None:
        if self.device is None or self.index is None:
            return None
        return self.device.current_stream(self.index)

    def mark(self) -> float:
        """The time now, marked on the compute stream if the job has one."""
        if self.index is None or not self._enabled:
            return self._now()
        return self._mark(self.compute_stream, self._pending) or self._miss()

    def mark_bound(self, *, adopt: bool = True) -> float:
        """For a bound of a phase or a step: marked on the current stream, which `adopt` makes the compute stream."""
        if self.index is None and (self.device is None or self.device.current() is None):
            return self._now()
        before = self.compute_stream
        self._follow_current_stream()
        now = self.mark()
        if not adopt:
            self.compute_stream = before
        return now

    def mark_side(self, stream: int) -> float | None:
        """The time now, if it could be marked on a stream other than the compute stream."""
        return self._mark(stream, self._side_pending) if self._enabled else None

    def reserve(self, count: int) -> list[tuple[float, Event]] | None:
        """Marks that a graph, which is about to be replayed on the compute stream, will record."""
        device, index = self.device, self.index
        if device is None or index is None or self.current_stream() != self.compute_stream:
            return None
        marks = []
        with self._recording:
            while not self.in_capture() and (event := self._take_event(device)) is not None:
                device.make(event, index, self.compute_stream)
                marks.append((self._now(), event))
                if len(marks) == count:
                    return marks
            self._free += [event for _, event in marks]
        return None

    def launched(self, marks: list[tuple[float, Event]]) -> None:
        """Only now would a query of their events be about this replay."""
        with self._recording:
            self._pending.extend(marks)
        self._unread += len(marks)

    @guarded
    def read(self) -> None:
        """Send our thread the times of the marks that the device has passed."""
        device, index = self.device, self.index
        if device is None or index is None or not (self._pending or self._side_pending):
            return
        if self._reading.acquire(blocking=False):
            try:
                if not self.in_capture():
                    with device.selected(index):
                        self._read(device)
            finally:
                self._reading.release()

    @guarded
    def probe(self) -> None:
        """Say where the compute stream stands, on a thread of ours. A wedged driver may keep it."""
        device, index = self.device, self.index
        if device is None or index is None or not self.last_mark:
            return
        if self._reading.acquire(blocking=False):
            try:
                if not self.captures and device.adopt(index):
                    self._read(device)
                    next_mark = self._pending[0][0] if self._pending else None
                    busy = bool(next_mark) or device.is_busy(index, self.compute_stream)
                    self._add(Probed(self._now(), next_mark, busy))
            finally:
                self._reading.release()

    def begin_capture(self) -> None:
        """Returns once no thread is touching an event, and none will until `end_capture`."""
        with _held(self._recording):
            self.captures += 1
        with _held(self._reading):
            pass

    def end_capture(self) -> None:
        with _held(self._recording):
            self.captures = max(self.captures - 1, 0)

    @guarded
    def read_memory(self, *, if_stale: bool = False) -> Memory | None:
        if self.device is not None and self.index is not None:
            now = self._now()
            fresh = if_stale and now - self._memory_read_at < _MEMORY_EVERY_S
            if not fresh and not self.in_capture():
                self.memory, self._memory_read_at = self.device.memory(self.index), now
        return self.memory

    @guarded
    def _follow_current_stream(self) -> None:
        if self.index is None and self.device and (index := self.device.current()) is not None:
            self.use(index)
        if (stream := self.current_stream()) is not None and not self.in_capture():
            self.compute_stream = stream

    def in_capture(self) -> bool:
        """The second test finds a capture that C++ began on this thread, out of our sight."""
        return bool(self.captures) or (self.device is not None and self.device.capturing())

    def is_capturing_here(self) -> bool:
        return bool(self.captures) and self.device is not None and self.device.capturing()

    def _miss(self) -> float:
        self.missed += 1
        return self._now()

    def _mark(self, stream: int, pending: deque[tuple[float, Event]]) -> float | None:
        device, index = self.device, self.index
        if device is None or index is None:
            return None
        if self._unread >= _READ_EVERY_MARKS or self.last_mark - self._read_at > _READ_EVERY_S:
            self.read()
        try:  # the hook must go on without its mark
            with self._recording:
                if self.captures or device.capturing():
                    return None
                if (event := self._free.pop() if self._free else self._take_event(device)) is None:
                    return None
                now = self.last_mark = self._now()
                device.record(event, index, stream)
                pending.append((now, event))
        except Exception as error:
            guard.caught("clock.DeviceClock._mark", error)
            return None
        self._unread += 1
        return now

    def _take_event(self, device: Device) -> Event | None:
        if not self._free and self._created >= MOST_EVENTS:
            self.read()
        if self._free:
            return self._free.pop()
        if self._created >= MOST_EVENTS:
            guard.dropped["device_timings"] += 1
            return None
        self._created += 1
        return device.event()

    def _read(self, device: Device) -> None:
        asked_at = self._now()
        marks, side_marks = [], []
        pending, side_pending = self._pending, self._side_pending
        try:
            if self._anchor is None and pending and device.has_passed(pending[0][1]):
                host_time, self._anchor = pending.popleft()
                self._anchor_time = host_time - self._alignment.offset
                marks.append((host_time, self._anchor_time))
            between, free = device.seconds_between, self._free
            while self._anchor and pending:
                if (seconds := between(self._anchor, pending[0][1])) is None:
                    break
                free.append(self._anchor)
                host_time, self._anchor = pending.popleft()
                self._anchor_time += seconds
                marks.append((host_time, self._anchor_time))
            while self._anchor and side_pending:
                if (seconds := between(self._anchor, side_pending[0][1])) is None:
                    break
                host_time, event = side_pending.popleft()
                side_marks.append((host_time, self._anchor_time + seconds))
                free.append(event)
        finally:  # what was read before the device failed still holds
            if marks:
                self._alignment.reached(marks)
            if pending:
                self._alignment.unreached(pending[0][0], asked_at)
            self._unread, self._read_at = 0, asked_at
            if marks or side_marks:
                self._add(Reached(marks, side_marks, self._alignment.offset))


@contextlib.contextmanager
def _held(lock: threading.Lock | threading.RLock) -> Iterator[None]:
    """A thread that is stuck in the driver with the lock must not hold the job up for ever."""
    acquired = lock.acquire(timeout=_CAPTURE_WAIT_S)
    try:
        yield
    finally:
        if acquired:
            lock.release()
