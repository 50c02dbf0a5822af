"""Cuts a rank's work into steps and what lies outside them."""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Mapping
from operator import attrgetter

from torch_otel.capture import guard
from torch_otel.model.records import Amendment, StepEnded, Thread
from torch_otel.process.steps.activities import Ledger
from torch_otel.process.work import SHOWN_ANYWHERE, Work

HOLD_S = 2.0
"""How long finished work waits for what may still belong with it."""
_PROVISIONAL_SPELL_S = 3.0
_PROVISIONAL_HOLD_S = 30.0
_MOST_OPEN = 32_768
_KEPT_WHEN_SHEDDING = 1024
_MOST_HELD = 4096
_END = attrgetter("end")


class ClosedStep:
    """A step that has ended, with its work. It grows until it is taken, if records extend it."""

    def __init__(self, first: StepEnded, work: list[Work], ledger: Ledger, shed: int) -> None:
        self.first, self.work, self.shed = first, work, shed
        self.ledger = ledger
        """Of the gap before it, and of the work that was shed."""
        self.number, self.thread, self.failure = first.number, first.thread, first.failure
        self.start, self.end, self.on_device = first.start, first.end, first.on_device
        self.keys = {first.key}
        self.inferred, self.trainer_flops = first.inferred, first.trainer_flops
        self.items, self.attributes = dict(first.items or {}), dict(first.attributes or {})

    def amend(
        self, items: Mapping[str, float] | None, attributes: Mapping[str, object] | None
    ) -> None:
        for unit, count in (items or {}).items():
            self.items[unit] = self.items.get(unit, 0) + count
        self.attributes.update(attributes or {})

    def all_items(self) -> dict[str, float]:
        return {**self.inferred, **self.items}


class Timeline:
    """Holds work until it is known which step it belongs to. Only our thread uses it.

    Its memory is bounded. Work that it sheds loses its span, and still counts in its step's figures.
    """

    def __init__(self) -> None:
        self.open: list[Work] = []
        """Since the last step's end: the next step's, or outside any."""
        self.outside: list[Work] = []
        self.held: deque[ClosedStep] = deque()
        self.last: StepEnded | None = None
        self._ledger, self._shed = Ledger(), 0
        self._early_items: Counter[str] = Counter()
        """What threads that don't train have added to the step under way."""
        self._hold, self._any_taken = HOLD_S, False
        self._last_duration = 0.0

    @property
    def is_empty(self) -> bool:
        """Whether nothing is waiting for the next step."""
        return not (self.open or self._early_items or self._shed) and self._ledger.is_empty

    def skip(self) -> None:
        """Entries are missing, so the next step to end can't be measured."""
        self.open = [work for work in self.open if work.end]
        self._ledger.unmeasured = "dropped_records"

    def add_step(self, record: StepEnded) -> None:
        self.last = record
        if record.extends:
            self._extend(record)
            return
        start, during = record.start, self.open
        if before := [work for work in during if work.start < start]:
            during = [work for work in during if work.start >= start]
            self._put_outside(before, record.thread)
        step = ClosedStep(record, during, self._ledger, self._shed)
        self.held.append(step)
        self.open, self._ledger, self._shed = [], Ledger(), 0
        self._last_duration = record.end - record.start
        if self._early_items:
            step.amend(self._early_items, None)
            self._early_items = Counter()

    def amend(self, record: Amendment) -> bool:
        """False if the step has been exported."""
        if record.key is None:
            self._early_items.update(record.items)
            return True
        for step in reversed(self.held):
            if record.key in step.keys:
                step.amend(record.items, record.attributes)
                return True
        return False

    def withdraw(self) -> None:
        """What other threads did meanwhile may belong to the step of the one that takes over."""
        others: list[Work] = []
        for step in self.held:
            own = [work for work in step.work if work.thread is step.thread]
            self.outside += [work for work in own if work.kind in SHOWN_ANYWHERE]
            others += [work for work in step.work if work.thread is not step.thread]
        self.open[:0] = others
        self.held.clear()
        self.last = None

    def ready_steps(
        self, now: float, reached: float, *, everything: bool = False, is_followed: bool = False
    ) -> list[ClosedStep]:
        """`reached` is how far the device has got. Only `everything` takes steps that are beyond it.

        `is_followed` says that a later step has ended, which is still on the tape.
        """
        ready = []
        while self.held and (everything or self._is_ready(self.held[0], now, reached, is_followed)):
            ready.append(self.held.popleft())
            self._any_taken = True
        return ready

    def finished_steps(self, reached: float) -> list[ClosedStep]:
        """All that the device is through with, without waiting for what may still belong to them."""
        ready = []
        while self.held and not awaits_device(self.held[0], reached):
            ready.append(self.held.popleft())
        return ready

    def release(
        self, now: float, step_start: float | None, thread: Thread | None, *, everything: bool
    ) -> None:
        """Move out what can no longer be part of the next step, and bound what can."""
        if step_start is None:
            # Nothing shows a step yet, but a plain model's forward pass would look just like this.
            step_start = now if everything else now - max(self._hold, 2 * self._last_duration)
        if self.open and self.open[0].start < step_start:
            leaving = [work for work in self.open if work.start < step_start and work.end]
            self.open = [work for work in self.open if work.start >= step_start or not work.end]
            self._put_outside(leaving, thread)
        if len(self.open) > _MOST_OPEN:
            self._shed_short_work(thread)
        self._ledger.bound(self.open)

    def take_outside(self, reached: float, *, unfinished_too: bool = False) -> list[Work]:
        """`reached` holds back the calls whose device time is still to come."""
        taken, kept = list[Work](), list[Work]()
        for work in self.outside:
            pending = getattr(work, "timing", None) == "device" and work.end > reached
            (taken if unfinished_too or (work.end and not pending) else kept).append(work)
        if (excess := len(kept) - _MOST_OPEN) > 0:
            guard.dropped["records"] += excess
        self.outside = kept[-_MOST_OPEN:]
        return taken

    def _put_outside(self, leaving: list[Work], thread: Thread | None) -> None:
        self._ledger.add(leaving, thread)
        self.outside += [work for work in leaving if work.kind in SHOWN_ANYWHERE]

    def _extend(self, part: StepEnded) -> None:
        if self.held:
            step = self.held[-1]
            self._hold = max(self._hold, 2 * (part.end - step.end))
            step.work += [work for work in self.open if work.start < part.end]
            step.ledger.merge(self._ledger)
            step.end, step.on_device = part.end, step.on_device and part.on_device
            step.shed += self._shed
            step.keys.add(part.key)
            step.amend(part.items, part.attributes)
            step.trainer_flops += part.trainer_flops
            for unit, count in part.inferred.items():
                step.inferred[unit] = step.inferred.get(unit, 0) + count
            self.open = [work for work in self.open if work.start >= part.end]
            self._ledger, self._shed = Ledger(), 0
        else:  # it came too late, and is part of the gap. The next will be waited for.
            self._hold = max(self._hold, 2 * (part.end - part.start))
            self._put_outside(self.open, part.thread)
            self.open = []

    def _is_ready(self, step: ClosedStep, now: float, reached: float, is_followed: bool) -> bool:
        age = now - step.end
        if step.failure or len(self.held) > _MOST_HELD:
            return True
        if awaits_device(step, reached):
            return False
        if self.held[-1].first.provisional and not self._any_taken:
            spell = self.held[-1].end - step.start
            if spell < _PROVISIONAL_SPELL_S and age < _PROVISIONAL_HOLD_S:
                return False
        is_followed = is_followed or len(self.held) > 1
        return age > self._hold or (is_followed and all(map(_END, step.work)))

    def _shed_short_work(self, thread: Thread | None) -> None:
        sheddable = [w for w in self.open if w.end and not w.failure and w.kind != "operation"]
        shown = (work for work in sheddable if work.kind in (*SHOWN_ANYWHERE, "phase"))
        kept = set(heapq.nlargest(_KEPT_WHEN_SHEDDING, shown, key=lambda w: w.end - w.start))
        gone = [work for work in sheddable if work not in kept]
        self._ledger.add(gone, thread)
        self._shed += sum(work.kind in (*SHOWN_ANYWHERE, "phase") for work in gone)
        leaving = set(gone)
        self.open = [work for work in self.open if work not in leaving]
        if (excess := len(self.open) - _MOST_OPEN) > 0:  # failed or never finished, by the thousand
            self._shed += excess
            del self.open[:excess]


def awaits_device(step: ClosedStep | StepEnded, reached: float) -> bool:
    return step.on_device and reached < step.end and not step.failure
