"""The phase under way on one thread, and when its last known piece of work ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from torch_otel.capture import stored
from torch_otel.capture.steps.batches import Fetch
from torch_otel.capture.tape import Sites, Tape
from torch_otel.model.sites import Began, Issued, Kind, SpentSite, WorkSite


class Phases:
    """Writes one thread's phases, one at a time, and its other work. Only that thread calls it."""

    def __init__(self, tape: Tape, sites: Sites, now: float) -> None:
        self.current: Began | None = None
        self.name: str | None = None
        """The current one's."""
        self.free_since = now
        self._tape, self._write, self._sites = tape, tape.write, sites

    def begin(self, name: str, now: float, attributes: Mapping[str, Any] | None = None) -> Began:
        site = self._sites[WorkSite, "phase", name, tuple(attributes.items()) if attributes else ()]
        self._write(site, now)
        self.current, self.name = Began(site, now), name
        return self.current

    def end(self, phase: Began, now: float, error: BaseException | None) -> None:
        if error is None or stored.is_a(error, StopIteration):
            self._write(phase.site, now, phase.time)
        else:
            self._tape.finish(phase, now, error)
        self.current, self.name, self.free_since = None, None, now

    def discard(self) -> None:
        if (phase := self.current) is not None:
            self._write(phase.site, phase.time, phase.time)
            self.current = self.name = None

    def begin_other(
        self,
        kind: Kind,
        name: str,
        now: float,
        calls: Sequence[Issued] = (),
        attributes: tuple[tuple[str, Any], ...] = (),
    ) -> Began:
        """Work that may lie inside a phase."""
        site = self._sites[WorkSite, kind, name, attributes]
        self._write(site, now, 0.0, calls)
        return Began(site, now, calls)

    def infer(self, name: str, now: float) -> None:
        """A phase whose start we can't see is all that came since the last known work."""
        self.add("phase", name, self.free_since, now)
        self.free_since = now

    def add_waits(self, waits: list[Fetch]) -> None:
        if len(waits) > 1 and waits[0].opening:  # starting the loader is part of its first wait
            waits = [replace(waits[1], start=waits[0].start), *waits[2:]]
        for fetch in waits:
            self.add("phase", "data", fetch.start, fetch.end)
            if fetch.first:
                self.note("first_batch", "first_batch", fetch.start, fetch.end)

    def add(self, kind: Kind, name: str, start: float, end: float) -> None:
        """Work that is over. No phase that we infer begins before its end."""
        self._write(self._sites[SpentSite, kind, name], end, start)
        if end > self.free_since:
            self.free_since = end

    def note(self, kind: Kind, name: str, start: float, end: float) -> None:
        """The same for what lies inside other work."""
        self._write(self._sites[SpentSite, kind, name], end, start)
