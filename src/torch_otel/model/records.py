"""The plain records that training threads hand to our thread. None holds a torch object.

Times are `time.perf_counter()` seconds. An `end` of 0 means that the work is under way.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry.trace import SpanContext

Attributes = dict[str, Any]
MOST_TEXT = 8192


class Failure(NamedTuple):
    type: str
    message: str
    stack: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Text only: the exception itself would keep frames, and so tensors, alive."""
        kind = type(error)
        prefix = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        try:
            message = str(error)
        except Exception:
            message = "<unprintable>"
        stack = "".join(traceback.format_tb(error.__traceback__))
        return cls(prefix + kind.__qualname__, message[:MOST_TEXT], stack[-MOST_TEXT:])


@dataclass(eq=False)
class Group:
    name: str
    """The same on all members, and never reused in an attempt."""
    label: str
    """What metrics call it."""
    ranks: Sequence[int]
    backend: str
    mesh_dimension: str | None = None
    issued: int = 0
    transfers: dict[tuple[str, int], int] = field(default_factory=dict)
    """The last sequence number by direction and peer."""
    backlog: Callable[[], int | None] | None = None
    """On a device backend: how many operations are enqueued and not complete, if it says."""

    def next_transfer(self, direction: str, peer: int) -> int:
        number = self.transfers[direction, peer] = self.transfers.get((direction, peer), 0) + 1
        return number


class Timed:
    """Rarely set fields are class defaults, which cost the hot path nothing."""

    name: str
    start: float
    end = 0.0
    failure: Failure | None = None
    parent: SpanContext | None = None
    """The user's span that was active, for work outside declared steps."""
    written = False
    device_pending = False
    device_span: tuple[float, float] | None = None

    def bounds(self) -> tuple[float, float]:
        return self.device_span or (self.start, self.end)


class Collective(Timed):
    sequence = 0
    timing = "completion"
    """`wait` and `launch` are provisional until the operation ends."""
    origin = "other"
    detail: tuple[str, Any] | None = None
    peer: int | None = None
    """The other end of a transfer, or the root, as a global rank."""
    sparse = False
    blocking = False
    """Whether the caller does nothing else until it completes."""
    awaited = False
    outlived_untraced_step = False
    device_backend = False

    def __init__(self, name: str, group: Group, size: int, dtype: object, start: float) -> None:
        self.name = name
        self.group = group
        self.size = size
        self.dtype = dtype
        self.start = start
        self.end = 0.0

    @property
    def in_flight(self) -> bool:
        """Work with no future counts only once it is waited for: it may have been abandoned."""
        return not self.end and (self.timing == "completion" or self.awaited)


class Phase(Timed):
    def __init__(self, name: str, start: float, end: float = 0.0) -> None:
        self.name = name
        self.start = start
        self.end = end


class Operation(Timed):
    """A rare piece of work with a span of its own: a constructor, a plan, a checkpoint."""

    def __init__(self, name: str, start: float, attributes: Attributes) -> None:
        self.name = name
        self.start = start
        self.attributes = attributes
        self.events: list[tuple[str, Attributes]] = []
        self.omitted_events_attribute: str | None = None
        """The attribute that counts the events left out, the last ones first."""


class Pause(Timed):
    """The training thread waited for communication (`wait`), or ran `gc` or `evaluation`."""

    def __init__(self, name: str, start: float, end: float) -> None:
        self.name = name
        self.start = start
        self.end = end


@dataclass(eq=False, slots=True)
class Epoch:
    number: int
    start: float
    mode: str = "train"
    end: float = 0.0


class Step(Timed):
    """Sent when a step ends. A second optimizer in the iteration sends the same number again."""

    name = "step"
    epoch: Epoch | None = None
    global_number: int | None = None
    mode = "train"
    inferred_samples = 0
    joined = False
    """An iteration that this rank, out of data under `join()`, only shadowed."""

    def __init__(self, number: int, start: float, end: float) -> None:
        self.number = number
        self.start = start
        self.end = end
        self.items: dict[str, float] = {}
        self.attributes: Attributes = {}


class LateItems(Timed):
    """Items that the user added just after their step had ended."""

    name = "items"

    def __init__(self, step: Step, time: float, items: dict[str, float]) -> None:
        self.step = step
        self.start = self.end = time
        self.items = items
