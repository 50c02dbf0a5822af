"""What ran on the host while a CUDA graph was captured."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch_otel.capture.device.clock import Event
from torch_otel.capture.hooks.sequences import Sequences
from torch_otel.capture.steps.embedded import Shape
from torch_otel.model.records import Request
from torch_otel.model.sites import Issued

_MOST_MARKS = 1024


class Marks(Protocol):
    """Nodes of ours in a graph, each of which records an event."""

    def __len__(self) -> int: ...
    def add(self, stream: int) -> None: ...
    def aim(self, events: Sequence[Event]) -> None:
        """The next replay records these."""

    def rest(self) -> None:
        """Later replays record none of them."""


@dataclass(eq=False)
class Graph:
    """It doesn't change once its capture is over."""

    thread_id: int
    device: int | None = None
    stream: int | None = None
    """The one on which the capture began. In a replay, the compute stream takes its place."""
    calls: list[tuple[Request, Sequences]] = field(default_factory=list)
    embeddings: list[tuple[Shape, Shape]] = field(default_factory=list)
    trains: bool = False
    """It holds a backward pass."""
    optimizers: dict[Hashable, None] = field(default_factory=dict)
    seen: bool = True
    """False for a graph that was captured before we were instrumenting."""
    marks: Marks | None = None
    """One before and one after each wait for communication. None if any wait lacks them."""
    unawaited: dict[int, Issued] = field(default_factory=dict)
    """By address, the asynchronous calls for which no wait has been seen."""

    @property
    def communicates(self) -> bool:
        return not self.seen or any(sequences.is_shared for _, sequences in self.calls)

    def mark(self) -> None:
        marks, self.marks = self.marks, None  # so that a fault leaves the graph untimed
        if marks is not None and self.stream is not None and len(marks) < _MOST_MARKS:
            marks.add(self.stream)
            self.marks = marks
