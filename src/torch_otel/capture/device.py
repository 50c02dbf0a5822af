"""Durations on an accelerator, from pooled events that are read later and never waited for.

Only training threads call this, because a query from another thread would break graph capture.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from torch_otel.capture import guard
from torch_otel.capture.guard import guarded
from torch_otel.capture.memory import Reading
from torch_otel.model.records import Collective, Timed
from torch_otel.model.settings import Settings

MOST_EVENTS = 4096
_BATCH_RECORDS = 1024
_MEMORY_EVERY_S = 1.0


class Event(Protocol):
    def record(self) -> None: ...
    def query(self) -> bool: ...
    def elapsed_time(self, later: Event, /) -> float: ...


class Device(Protocol):
    def current(self) -> int | None:
        """This thread's device, or None if the job has no context on it."""

    def capturing(self) -> bool: ...
    def event(self) -> Event: ...
    def memory(self) -> Reading: ...


@dataclass(slots=True, eq=False)
class Mark:
    event: Event
    host_time: float
    users: int = 1


@dataclass(slots=True)
class _Timing:
    record: Timed
    start: Mark
    end: Mark


class DeviceClock:
    def __init__(self, settings: Settings) -> None:
        self.device: Device | None = None
        self.memory: Reading | None = None
        self._settings = settings
        self._index: int | None = None
        self._created = 0
        self._free: list[Event] = []
        self._open: list[_Timing] = []
        self._sealed: deque[list[_Timing]] = deque()
        self._polling = threading.Lock()
        self._memory_read_at = float("-inf")

    def times_collectives(self, step: int) -> bool:
        every = self._settings.device_timing_every
        return every > 0 and (step % every == 0 or self._settings.schedules(step))

    @guarded
    def mark(self) -> Mark | None:
        """Record an event on the current stream, if that is safe and the pool has one."""
        if self.device is None or not self._settings.device_timing_every or not self._usable():
            return None
        self._poll()
        if self._free:
            event = self._free.pop()
        elif self._created < MOST_EVENTS:
            event = self.device.event()
            self._created += 1
        else:
            guard.dropped["device_timings"] += 1
            return None
        now = perf_counter()
        event.record()
        return Mark(event, now)

    def time(self, record: Timed, start: Mark | None, end: Mark | None) -> None:
        """Give `record` the time between two marks, once the device has passed both."""
        if start is not None and end is not None:
            start.users += 1
            end.users += 1
            record.device_pending = True
            self._open.append(_Timing(record, start, end))
            if len(self._open) >= _BATCH_RECORDS:
                self.seal()

    def share(self, mark: Mark | None) -> Mark | None:
        """One more holder, who must release it too."""
        if mark is not None:
            mark.users += 1
        return mark

    def release(self, *marks: Mark | None) -> None:
        """Whoever made a mark releases it. Its event is reused when no timing needs it."""
        for mark in marks:
            if mark is not None:
                mark.users -= 1
                if mark.users == 0:
                    self._free.append(mark.event)

    def seal(self) -> None:
        """End a batch of timings, which are placed on the host's clock together."""
        if self._open:
            batch, self._open = self._open, []
            self._sealed.append(batch)

    @guarded
    def settle(self) -> None:
        """Take the timings that are ready."""
        if self._sealed and self._usable():
            self._poll()

    @guarded
    def read_memory(self, *, if_stale: bool = False) -> Reading | None:
        now = perf_counter()
        fresh = if_stale and now - self._memory_read_at < _MEMORY_EVERY_S
        if self.device is not None and not fresh and self._usable():
            self.memory, self._memory_read_at = self.device.memory(), now
        return self.memory

    def _usable(self) -> bool:
        assert self.device is not None
        index = self.device.current()
        if index is None or self.device.capturing():
            return False
        if self._index is None:
            self._index = index
        return index == self._index  # events of two devices can't be compared

    def _poll(self) -> None:
        if not self._sealed or not self._polling.acquire(blocking=False):
            return
        try:
            while self._sealed and _passed(self._sealed[0]):
                self._resolve(self._sealed.popleft())
        finally:
            self._polling.release()

    def _resolve(self, batch: list[_Timing]) -> None:
        origin = batch[0].start.event
        marks = {mark for timing in batch for mark in (timing.start, timing.end)}
        since = {mark: origin.elapsed_time(mark.event) / 1000 for mark in marks}
        # The earliest placement in which no event happens before the host recorded it.
        offset = max(mark.host_time - since[mark] for mark in marks)
        for timing in batch:
            start, end = offset + since[timing.start], offset + since[timing.end]
            timing.record.device_span = (start, max(start, end))
            if isinstance(timing.record, Collective):
                timing.record.timing = "device"
            timing.record.device_pending = False
            self.release(timing.start, timing.end)


def _passed(batch: list[_Timing]) -> bool:
    # The newest is the likeliest to be unfinished, so a busy device costs one query.
    return all(t.end.event.query() and t.start.event.query() for t in reversed(batch))
