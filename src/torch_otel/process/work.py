"""Pieces of work as our thread knows them, put together from the records that mention each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.trace import SpanContext

from torch_otel.model import names
from torch_otel.model.records import Attributes, Failure, Issued, Thread

Span = tuple[float, float]
SHOWN_ANYWHERE = ("collective", "operation", "replay")
"""The kinds that get a span in a step or outside one. Phases get one only in a step."""


class Work:
    """A phase, an operation, a wait, a replay or a pause. Only our thread ever sees one.

    `start` and `end` are host times, and an `end` of 0 means that it is under way. Rarely set
    fields are class defaults, which cost nothing to make.
    """

    failure: Failure | None = None
    parent: SpanContext | None = None
    written = False
    attributes: Mapping[str, Any] | None = None
    events: Sequence[tuple[str, Attributes]] = ()
    omitted_events_attribute: str | None = None
    calls: Sequence[Collective] = ()
    """Those that a wait is for, or that a replay holds."""
    device_span: Span | None = None
    """When the device did it, placed on the host's clock."""

    def __init__(self, kind: str, name: str, start: float, end: float, thread: Thread) -> None:
        self.kind = kind
        self.name = name
        self.start = start
        self.end = end
        self.thread = thread

    def bounds(self) -> Span:
        return self.device_span or (self.start, self.end)


class Collective(Work):
    """A collective or a transfer. On a device, `end` is when the host had launched it."""

    kind = "collective"
    timing = "completion"
    """`wait` is provisional until the call ends, and `device` until the device has passed it."""
    awaited = False
    awaited_on_device = False
    outlived_untraced_step = False
    device_seconds: Span | None = None
    """Its bounds on the device's own clock."""

    def __init__(self, issued: Issued) -> None:
        self.issued = issued
        self.request, self.group, self.sequence, self.start, self.thread, self.blocking, parent = (
            issued
        )
        self.name, self.peer = self.request.name, self.request.peer
        self.end = 0.0
        if parent is not None:
            self.parent = parent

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
