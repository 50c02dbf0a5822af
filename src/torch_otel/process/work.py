"""Pieces of work as our thread knows them, put together from the records that mention each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from opentelemetry.trace import SpanContext

from torch_otel.model import names
from torch_otel.model.records import Attributes, Ended, Failure, Group, Issued, Request, Thread

Span = tuple[float, float]
_LONGEST_BURST = 128
SHOWN_ANYWHERE = ("collective", "operation", "replay")
"""The kinds that get a span in a step or outside one. Phases get one only in a step."""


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
    parent: SpanContext | None = None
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

    issued: Issued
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
    def of(issued: Issued) -> Collective:
        request = issued.request
        return Collective(
            "collective",
            request.name,
            issued.time,
            0.0,
            issued.thread,
            issued.parent,
            issued=issued,
            request=request,
            group=issued.group,
            sequence=issued.sequence,
            peer=request.peer,
            blocking=issued.blocking,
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


class Burst(Work, kw_only=True):
    """Blocking calls of one kind that a thread made on the host in a row, and that all succeeded.

    An ordinary step needs only their sums. They become objects where a span or a stall shows them.
    """

    issued: list[Issued]
    spans: list[Span]

    @staticmethod
    def at(tape: Sequence[Any], start: int) -> Burst | None:
        """The one that begins with this `Issued` record, if any does."""
        first, calls, spans = tape[start], [], []
        thread, group, name, origin = (
            first.thread,
            first.group,
            first.request.name,
            first.request.origin,
        )
        for at in range(start, min(start + 2 * _LONGEST_BURST, len(tape) - 1), 2):
            issued, ended = tape[at], tape[at + 1]
            if not (
                type(ended) is Ended
                and ended.issued is issued
                and ended.timing == "completion"
                and ended.failure is None
                and issued.blocking
                and issued.thread is thread
                and issued.group is group
                and issued.request.name == name
                and issued.request.origin == origin
                and not issued.request.on_device
            ):
                break
            calls.append(issued)
            spans.append((issued.time, ended.time))
        if len(calls) < 2 or name in names.TRANSFERS:
            return None
        return Burst("burst", name, first.time, spans[-1][1], thread, issued=calls, spans=spans)

    def as_calls(self) -> list[Collective]:
        made = list(map(Collective.of, self.issued))
        for call, (_, end) in zip(made, self.spans, strict=True):
            call.end = end
        return made


def spelled_out(pieces: Iterable[Work]) -> list[Work]:
    """With each burst's calls in its place."""
    return [
        each for work in pieces for each in (work.as_calls() if type(work) is Burst else (work,))
    ]
