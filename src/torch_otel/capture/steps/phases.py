"""The phase under way on one thread, and when its last known piece of work ended."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from torch_otel.capture import stored
from torch_otel.capture.steps.batches import Fetch
from torch_otel.model.records import Began, Failure, Finished, Kind, Record, Spent, Thread


class Phases:
    """Records one thread's phases, one at a time. Only that thread's `StepMachine` calls it."""

    def __init__(self, thread: Thread, add: Callable[[Record], None], now: float) -> None:
        self.current: Began | None = None
        self.free_since = now
        self._thread, self._add = thread, add

    def in_progress(self, name: str) -> Began | None:
        return self.current if self.current and self.current.name == name else None

    def begin(self, name: str, now: float, attributes: Mapping[str, Any] | None = None) -> Began:
        self.current = Began("phase", name, now, self._thread, attributes)
        self._add(self.current)
        return self.current

    def end(self, phase: Began, now: float, error: BaseException | None) -> None:
        failure = None if error is None or stored.is_a(error, StopIteration) else Failure.of(error)
        self._add(Finished(phase, now, failure))
        self.current, self.free_since = None, now

    def discard(self) -> None:
        if self.current is not None:
            self._add(Finished(self.current, self.current.time))
            self.current = None

    def infer(self, name: str, now: float) -> None:
        """A phase whose start we can't see is all that came since the last known work."""
        self._add(Spent("phase", name, self.free_since, now, self._thread))
        self.free_since = now

    def add_waits(self, waits: list[Fetch]) -> None:
        if len(waits) > 1 and waits[0].opening:  # starting the loader is part of its first wait
            waits = [replace(waits[1], start=waits[0].start), *waits[2:]]
        for fetch in waits:
            self.add_data_wait(fetch.start, fetch.end)
            if fetch.first:
                self._add(Spent("first_batch", "first_batch", fetch.start, fetch.end, self._thread))

    def add_data_wait(self, start: float, end: float) -> None:
        self._add(Spent("phase", "data", start, end, self._thread))
        self.free_since = max(self.free_since, end)

    def add(self, kind: Kind, start: float, end: float) -> None:
        """Work that is no phase, and gets no span."""
        self._add(Spent(kind, kind, start, end, self._thread))
        self.free_since = max(self.free_since, end)
