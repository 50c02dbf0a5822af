"""Cuts the stream of records into steps and the work outside them. Only the pump calls this."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass

from torch_otel.capture import guard
from torch_otel.model.records import Collective, LateItems, Operation, Pause, Phase, Step, Timed

HOLD_S = 2.0
"""How long finished work waits for what may still belong with it."""
DEVICE_HOLD_S = 30.0
_MOST_OPEN = 8192
_KEPT_WHEN_SHEDDING = 1024
_MOST_HELD = 4096


@dataclass(slots=True)
class ClosedStep:
    step: Step
    records: list[Timed]
    before: list[Timed]
    """The records of the gap before it."""
    shed: int
    last_part: Step

    def bounds(self) -> tuple[float, float]:
        return self.step.bounds()[0], self.last_part.bounds()[1]


class Timeline:
    def __init__(self) -> None:
        self.open: list[Timed] = []
        """Since the last step's end: the next step's, or outside any."""
        self.outside: list[Timed] = []
        self.held: deque[ClosedStep] = deque()
        self.next_number = 0
        self._shed = 0
        self._released: list[Timed] = []
        self._hold = HOLD_S
        self._last_duration = 0.0

    def add_step(self, step: Step) -> None:
        if step.number < self.next_number:
            self._extend(step)
            return
        before = [r for r in self.open if r.start < step.start]
        during = [r for r in self.open if r.start >= step.start] if before else self.open
        self._put_outside(before)
        self.held.append(ClosedStep(step, during, self._released + before, self._shed, step))
        self.open, self._released, self._shed = [], [], 0
        self.next_number = step.number + 1
        self._last_duration = step.end - step.start

    def add_items(self, late: LateItems) -> bool:
        if not self.held or self.held[-1].step.number != late.step.number:
            return False
        totals = self.held[-1].step.items
        for unit, count in late.items.items():
            totals[unit] = totals.get(unit, 0) + count
        return True

    def ready_steps(self, now: float, *, everything: bool) -> list[ClosedStep]:
        ready = []
        while self.held and (everything or self._is_ready(self.held[0], now)):
            ready.append(self.held.popleft())
        return ready

    def release(self, now: float, step_start: float | None, *, everything: bool) -> None:
        """Move out what can no longer be part of the next step, and bound what can."""
        if step_start is None:
            # Nothing shows a step yet, but a plain model's forward pass would look just like this.
            step_start = now if everything else now - max(self._hold, 2 * self._last_duration)
        if self.open and self.open[0].start < step_start:
            leaving = [r for r in self.open if r.start < step_start and r.end]
            self.open = [r for r in self.open if r.start >= step_start or not r.end]
            self._put_outside(leaving)
            self._released = (self._released + leaving)[-_MOST_OPEN:]
        if len(self.open) > _MOST_OPEN:
            self._shed_short_records()

    def take_outside(self, *, unfinished_too: bool = False) -> list[Timed]:
        taken = [r for r in self.outside if unfinished_too or (r.end and not r.device_pending)]
        gone = set(taken)
        self.outside = [r for r in self.outside if r not in gone]
        if (excess := len(self.outside) - _MOST_OPEN) > 0:
            guard.dropped["records"] += excess
            del self.outside[:excess]
        return taken

    def _put_outside(self, records: list[Timed]) -> None:
        self.outside += [r for r in records if isinstance(r, Collective | Operation)]

    def _extend(self, part: Step) -> None:
        if self.held:
            closed = self.held[-1]
            self._hold = max(self._hold, 2 * (part.end - closed.last_part.end))
            closed.records += self.open
            closed.last_part = part
            closed.step.attributes.update(part.attributes)
            self.add_items(LateItems(part, part.end, part.items))
            closed.step.inferred_samples += part.inferred_samples
        else:
            self._hold = max(self._hold, 2 * (part.end - part.start))
            self._put_outside(self.open)
        self.open = []

    def _is_ready(self, closed: ClosedStep, now: float) -> bool:
        age = now - closed.last_part.end
        if closed.step.failure or len(self.held) > _MOST_HELD:
            return True
        if closed.last_part.device_pending:
            return age > DEVICE_HOLD_S
        if age > self._hold:
            return True
        return len(self.held) > 1 and all(r.end and not r.device_pending for r in closed.records)

    def _shed_short_records(self) -> None:
        sheddable = [
            r
            for r in self.open
            if r.end and not r.failure and isinstance(r, Collective | Pause | Phase)
        ]
        longest = heapq.nlargest(_KEPT_WHEN_SHEDDING, sheddable, key=lambda r: r.end - r.start)
        gone = set(sheddable).difference(longest)
        self._shed += sum(not isinstance(r, Pause) for r in gone)
        self.open = [r for r in self.open if r not in gone]
        if (excess := len(self.open) - _MOST_OPEN) > 0:  # failed or never finished, by the thousand
            self._shed += excess
            del self.open[:excess]
