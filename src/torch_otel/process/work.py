"""Pieces of work as our thread knows them, put together from the tape's entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from torch_otel.model import names
from torch_otel.model.records import Attributes, Failure, Group, Request, Thread
from torch_otel.model.sites import CallSite, Parent

Span = tuple[float, float]
CallKey = tuple[CallSite, float, int]
"""A call's site, time and sequence number as it was issued."""
SHOWN_ANYWHERE = ("collective", "operation", "replay")
"""The kinds that get a span in a step or outside one. Phases get one only in a step."""


class Position(NamedTuple):
    """Where the training thread stands."""

    thread: Thread | None = None
    number: int = 0
    """Of the step under way, or the next."""
    start: float | None = None
    """None between steps."""
    global_offset: int | None = None


class Work(Struct, eq=False, gc=False):
    """A phase, an operation, a wait, a replay or a pause. Only our thread ever sees one.

    `start` and `end` are host times, and an `end` of 0 means that it is under way. Like a record,
    it is hidden from the garbage collector.
    """

    kind: str
    name: str
    start: float
    end: float
    thread: Thread
    parent: Parent | None = None
    failure: Failure | None = None
    written: bool = False
    attributes: Mapping[str, Any] | None = None
    events: Sequence[tuple[str, Attributes]] = ()
    omitted_events_attribute: str | None = None
    calls: Sequence[Collective] = ()
    """Those that a wait is for, or that a replay holds."""
    device_span: Span | None = None
    """When the device did it, placed on the host's clock."""

    def bounds(self) -> Span:
        return self.device_span or (self.start, self.end)


class Collective(Work, kw_only=True):
    """A collective or a transfer. On a device, `end` is when the host had launched it."""

    key: CallKey
    request: Request
    group: Group
    sequence: int
    peer: int | None
    blocking: bool
    timing: str = "completion"
    """`wait` is provisional until the call ends, and `device` until the device has passed it."""
    awaited: bool = False
    awaited_on_device: bool = False
    outlived_untraced_step: bool = False
    device_seconds: Span | None = None
    """Its bounds on the device's own clock."""

    @staticmethod
    def of(site: CallSite, time: float, sequence: int) -> Collective:
        request = site.request
        return Collective(
            "collective",
            request.name,
            time,
            0.0,
            site.thread,
            site.parent,
            key=(site, time, sequence),
            request=request,
            group=site.group,
            sequence=sequence,
            peer=request.peer,
            blocking=site.blocking,
        )

    @property
    def is_transfer(self) -> bool:
        return self.name in names.TRANSFERS

    @property
    def in_flight(self) -> bool:
        """Work with no future counts only once it is waited for: it may have been abandoned."""
        return not self.end and (self.timing == "completion" or self.awaited)

    @property
    def is_timed(self) -> bool:
        if self.request.on_device:
            return self.device_seconds is not None
        return bool(self.end) and self.timing != "launch"
