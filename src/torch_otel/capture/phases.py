"""The phase under way on the training thread, and when its last known piece of work ended."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from torch_otel.capture.device import DeviceClock, Mark
from torch_otel.capture.feeds import Fetch
from torch_otel.model.records import Failure, Phase, Timed


class Phases:
    def __init__(self, clock: DeviceClock, add: Callable[[Timed], None]) -> None:
        self.current: Phase | None = None
        self.free_since = perf_counter()
        self.free_mark: Mark | None = None
        self._clock, self._add = clock, add
        self._start_mark: Mark | None = None

    def in_progress(self, name: str) -> Phase | None:
        return self.current if self.current and self.current.name == name else None

    def begin(self, name: str, now: float, mark: Mark | None) -> Phase:
        self.current, self._start_mark = Phase(name, now), mark
        self._add(self.current)
        return self.current

    def end(self, phase: Phase, error: BaseException | None) -> None:
        end, mark = perf_counter(), self._clock.mark()
        self._clock.time(phase, self._start_mark, mark)
        if error is not None and not isinstance(error, StopIteration):
            phase.failure = Failure.of(error)
        phase.end = end
        self._forget()
        self.free(end, mark)

    def discard(self) -> None:
        if self.current is not None:
            self.current.end = self.current.start  # an empty phase is never written
            self._forget()

    def infer(self, name: str, now: float, mark: Mark | None) -> None:
        """A phase whose start we can't see is all that came since the last known work."""
        self._add_ended(Phase(name, self.free_since, now), self.free_mark, mark)

    def add_waits(self, waits: list[Fetch]) -> None:
        if len(waits) > 1 and waits[0].opening:  # starting the loader is part of its first wait
            marks = waits[0].marks[0], waits[1].marks[1]
            waits = [waits[1]._replace(start=waits[0].start, marks=marks), *waits[2:]]
        for fetch in waits:
            self._add_ended(Phase("data", fetch.start, fetch.end), *fetch.marks)
            if fetch.end > self.free_since:
                self.free(fetch.end, self._clock.share(fetch.marks[1]))

    def free(self, since: float, mark: Mark | None = None) -> None:
        """Note the end of the last known piece of work, taking over `mark`."""
        self._clock.release(self.free_mark)
        self.free_since, self.free_mark = since, mark

    def _add_ended(self, phase: Phase, start: Mark | None, end: Mark | None) -> None:
        self._clock.time(phase, start, end)
        self._add(phase)

    def _forget(self) -> None:
        self._clock.release(self._start_mark)
        self.current = self._start_mark = None
