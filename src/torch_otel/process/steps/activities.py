"""Divides one thread's or stream's time among activities, so that the parts add up to the whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from torch_otel.model import names
from torch_otel.model.records import Thread
from torch_otel.process.steps.intervals import packed, split, union
from torch_otel.process.work import Collective, Span, Work

PRECEDENCE = (
    "paused",
    "checkpoint",
    "compilation",
    "evaluation",
    "rollout",
    "waiting",
    "gc",
    *names.PHASES,
    names.GRAPH_PHASE,
    "preparing",
)
"""An instant belongs to the first of these that covers it, and to `other` if none does."""
INTERRUPTION_OF = {
    names.CHECKPOINT_SAVE: "checkpoint",
    names.CHECKPOINT_LOAD: "checkpoint",
    names.EVALUATION: "evaluation",
    names.COMPILE: "compilation",
}
"""By an operation's name."""
_MOST_SPANS = 32_768


class Ledger:
    """The stretches that the driving thread spent on each activity since the last step ended.

    It keeps host times. They may overlap: a wait lies inside a phase, and a barrier inside a save.
    """

    def __init__(self) -> None:
        self.activities: dict[str, list[Span]] = defaultdict(list)
        self.phases: dict[str, list[Span]] = defaultdict(list)
        self.in_flight: list[Span] = []
        """Of calls on the host that don't block."""
        self.has_device_calls = False
        self.unmeasured: str | None = None
        """Why waiting can't be told from work, if it can't."""
        self.compacted = False

    @property
    def is_empty(self) -> bool:
        spans = (*self.activities.values(), *self.phases.values(), self.in_flight)
        return not (any(spans) or self.unmeasured)

    def add(self, pieces: Iterable[Work], thread: Thread | None) -> list[Collective]:
        """Takes the finished work of this thread, and returns its calls."""
        calls, waits, in_flight = [], self.activities["waiting"], self.in_flight
        for work in pieces:
            if type(work) is not Collective:
                if work.end and work.thread is thread:
                    self._add_other(work)
            elif work.thread is thread:
                calls.append(work)
                if not work.end:
                    continue
                if work.request.on_device:
                    self.has_device_calls = True
                if work.blocking:
                    waits.append((work.start, work.end))
                elif not work.request.on_device and work.timing != "launch":
                    in_flight.append((work.start, work.end))
        return calls

    def _add_other(self, work: Work) -> None:
        span = work.start, work.end
        if work.kind == "phase":
            if work.end > work.start:  # else it was taken back
                self.phases[work.name].append(span)
                if work.attributes and names.MICROBATCH in work.attributes:
                    self.activities["microbatch"].append(span)
        elif work.kind == "loss":
            self.phases["forward"].append(span)
        elif work.kind == "wait":
            self.activities["waiting"].append(span)
        elif work.kind == "unmeasured":
            self.unmeasured = work.name
        elif work.kind not in ("operation", "replay"):
            self.activities[work.kind].append(span)
        elif work.name in INTERRUPTION_OF:
            self.activities[INTERRUPTION_OF[work.name]].append(span)

    def merge(self, later: Ledger) -> None:
        for own, others in ((self.activities, later.activities), (self.phases, later.phases)):
            for name, spans in others.items():
                own[name] += spans
        self.in_flight += later.in_flight
        self.has_device_calls |= later.has_device_calls
        self.compacted |= later.compacted
        self.unmeasured = self.unmeasured or later.unmeasured

    def bound(self, to_come: list[Work]) -> None:
        """Keep memory flat through a step or a gap that never ends, without changing any total.

        No wait is moved onto work that is `to_come`, which would then count for nothing.
        """
        waits = self.activities["waiting"]
        others = [*self.phases.values(), *(s for s in self.activities.values() if s is not waits)]
        if sum(map(len, others)) > _MOST_SPANS:
            self.activities.clear()
            self.phases.clear()
            self.in_flight, self.unmeasured = [], "too_many_phases"
        elif len(waits) + len(self.in_flight) > 2 * _MOST_SPANS:
            others.append([(work.start, work.end) for work in to_come])
            cuts = sorted(time for spans in others for span in spans for time in span)
            self.activities["waiting"] = packed(waits, cuts)
            self.in_flight, self.compacted = packed(self.in_flight, cuts), True

    def divide(self, since: float, start: float, end: float) -> dict[str, list[Span]]:
        """The time from `since` to `end`, by activity."""
        parts, rest = {}, [(since, end)] if since < end else []
        for activity in PRECEDENCE:
            spans = self._spans(activity, start)
            parts[activity], rest = split(rest, union(spans)) if spans else ([], rest)
        return {**parts, "other": rest}

    def _spans(self, activity: str, start: float) -> list[Span]:
        """Compute counts only from the step's `start`. Its batch may be handed over before that."""
        if activity == "preparing":
            return self._unnamed_work(start)
        if not (phases := self.phases.get(activity)):
            return self.activities.get(activity) or []
        if activity == "data":
            return phases
        return [(max(first, start), last) for first, last in phases if last > start]

    def _unnamed_work(self, start: float) -> list[Span]:
        """Time that is in no phase of ours, and is the step's work all the same."""
        if not any(map(self.phases.get, ("forward", "backward", names.GRAPH_PHASE))):
            return [(start, float("inf"))]  # a declared step that we can't see into
        third_party = [
            s for name, spans in self.phases.items() if name not in PRECEDENCE for s in spans
        ]
        passes = self.activities.get("microbatch")
        schedule = [(min(passes)[0], max(passes)[1])] if passes else []  # its own bookkeeping
        return third_party + schedule + self._from_batch_to_forward()

    def _from_batch_to_forward(self) -> list[Span]:
        if not (self.phases.get("data") and self.phases.get("forward")):
            return []
        phases = sorted((span, name) for name, spans in self.phases.items() for span in spans)
        return [
            (batch[1], following[0])
            for (batch, name), (following, next_name) in pairwise(phases)
            # A pipeline's first stage runs its model between two fetches, with no backward pass yet.
            if name == "data" and next_name in ("forward", "data") and following[0] > batch[1]
        ]
