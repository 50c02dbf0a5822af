"""Adds steps up into epochs."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.clock import Clock
from torch_otel.model.limits import RateLimit
from torch_otel.model.records import Epoch
from torch_otel.process.metrics.series import Totals
from torch_otel.process.spans import attributes
from torch_otel.process.spans.traces import Traces
from torch_otel.process.steps.measuring import Batch

_MOST_LINKS = 100


@dataclass
class _Running:
    epoch: Epoch
    last_end: float = 0.0
    steps: int = 0
    items: Counter[str] = field(default_factory=Counter)
    links: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=_MOST_LINKS))


class Epochs:
    """Writes a span and a rate for each epoch, once its last step is in. Only our thread uses it."""

    def __init__(self, traces: Traces, totals: Totals, clock: Clock) -> None:
        self._traces, self._totals = traces, totals
        self._running: _Running | None = None
        self._limit = RateLimit(
            clock, 200, 1.0
        )  # `next(iter(loader))` makes an epoch of every step
        self._ends: WeakKeyDictionary[Epoch, float] = WeakKeyDictionary()

    @property
    def current(self) -> Epoch | None:
        return self._running.epoch if self._running else None

    @property
    def has_ended(self) -> bool:
        return self._running is not None and self._running.epoch in self._ends

    def note_end(self, epoch: Epoch, time: float) -> None:
        self._ends.setdefault(epoch, time)

    def add(self, epoch: Epoch, batch: Batch, lane: tuple[int, int] | None) -> None:
        if epoch is not self.current:
            self.close()
        running = self._running = self._running or _Running(epoch)
        running.steps += len(batch.steps)
        running.last_end = batch.steps[-1].end
        running.items.update(batch.items)
        if lane:
            running.links.append(lane)

    def close(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        epoch, items = running.epoch, dict[str, float](running.items)
        end = max(self._ends.get(epoch, 0.0), running.last_end)
        self._totals.add_epoch(epoch.mode, items, end - epoch.start)
        if not self._limit.allows():
            guard.dropped["spans"] += 1
            return
        details = {
            names.EPOCH_NUMBER: epoch.number,
            names.EPOCH_STEPS: running.steps,
            names.STEP_MODE: epoch.mode,
            **attributes.of_items(
                names.EPOCH_ITEMS, names.EPOCH_THROUGHPUT, items, end - epoch.start
            ),
        }
        self._traces.standalone(names.EPOCH, epoch.start, end, details).links = list(running.links)
