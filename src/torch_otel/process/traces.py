"""Decides which steps and other work become traces, and plans their roots and lanes."""

from __future__ import annotations

import functools
import statistics
from collections import Counter, deque
from time import perf_counter

from opentelemetry.trace import SpanContext

from torch_otel.capture import guard
from torch_otel.capture.recorder import Recorder
from torch_otel.model import names
from torch_otel.model.identity import Identity
from torch_otel.model.limits import RateLimit
from torch_otel.model.records import Attributes, Collective, Failure, Operation, Timed
from torch_otel.process import attributes, lanes
from torch_otel.process.figures import Figures
from torch_otel.process.spans import Planned, SpanWriter, span_context
from torch_otel.process.timeline import ClosedStep

SETUP_S = 60.0
_LATE_S = 60.0
_MOST_PLANNED = 20_000
_MOST_HISTORY = 128
_LOW_BITS = (1 << 64) - 1
_SLOW_BY_S = 0.05
_STALL_SHARES = (names.STEP_NUMBER, names.STEP_GLOBAL)


class Traces:
    def __init__(self, recorder: Recorder, writer: SpanWriter) -> None:
        self.outbox: deque[Planned] = deque()
        self.history: deque[tuple[int, Figures]] = deque(maxlen=_MOST_HISTORY)
        self._recorder, self._writer = recorder, writer
        self._identity, self._settings = recorder.identity, recorder.settings
        self._began = perf_counter()
        self._first_step_start = float("inf")
        self._intervals = 0
        self._interrupted: int | None = None
        self._force_next_interval = False
        self._spent: Counter[int] = Counter()
        """Spans so far in the traces that are written in several goes, by trace id."""
        self._late: list[tuple[Timed, Planned]] = []
        self._durations: deque[float] = deque(maxlen=32)
        self._slow, self._failed = RateLimit(5, 30.0), RateLimit(20, 5.0)
        self._notable = RateLimit(100, 1.0)
        # Asked on the training thread and again here, a stateful sampler must answer only once.
        self._sampled = functools.lru_cache(maxsize=1024)(self._ask_sampler)

    def lane_context(self, number: int) -> SpanContext | None:
        """The `rank N` span that step `number` will have, if it is scheduled."""
        if not (self._settings.schedules(number) and self._sampled(number)):
            return None
        return span_context(self.ids(names.STEP, number)[0], self._lane_id(number))

    def ids(self, kind: str, number: int = 0, part: int | None = None) -> tuple[int, int]:
        identity = self._identity
        if not identity.agreed:
            return identity.ids(kind, number, "alone", identity.rank)
        part = identity.rank // self._settings.trace_ranks if part is None else part
        trace_id, root_id = identity.ids(kind, number, part)
        # Ratio samplers read the low bits, and must treat all parts of a step alike.
        return trace_id & ~_LOW_BITS | identity.ids(kind, number)[0] & _LOW_BITS, root_id

    def step(self, closed: ClosedStep, figures: Figures) -> tuple[int, int] | None:
        """Returns the ids of the step's lane if it is traced."""
        step, (start, end) = closed.step, closed.bounds()
        self._first_step_start = min(self._first_step_start, step.start)
        if figures.own and not step.joined:
            self.history.append((step.number, figures))
        scheduled = self._settings.schedules(step.number) and self._sampled(step.number)
        slow = self._is_slow(figures.duration)
        failed = step.failure is not None or any(r.failure for r in closed.records)
        forced = self._interrupted == step.number or (failed and self._failed.allows())
        if not (
            scheduled or forced or (slow and self._slow.allows() and self._sampled(step.number))
        ):
            self._outside_of_untraced(closed.records)
            return None
        common = self._common(step.number, step.global_number)
        details = attributes.of_step(step, figures)
        lane = self._lane(self.ids(names.STEP, step.number)[0], start, end, details, common, forced)
        lane.span_id, lane.failure = self._lane_id(step.number), step.failure
        if scheduled:
            root_id = self._root(names.STEP, step.number, lane, common)
            lane.parent_id = 0 if step.failure else root_id
        self._fill(lane, closed.records, common, shed=closed.shed, wait=True)
        self._spent.pop(lane.trace_id, None)
        return lane.trace_id, lane.span_id

    def interrupted_step(
        self,
        number: int,
        start: float,
        records: list[Timed],
        failure: Failure | None,
        notes: Attributes,
    ) -> Planned:
        """Write what a step has done so far, since it may never end."""
        offset = self._recorder.steps.global_offset
        common = self._common(number, None if offset is None else number + offset)
        details = {**notes, names.STEP_PARTIAL: True}
        trace_id = self.ids(names.STEP, number)[0]
        lane = self._lane(trace_id, start, perf_counter(), details, common, forced=True)
        lane.failure = failure
        if self._settings.schedules(number) and self._sampled(number):
            self._root(names.STEP, number, lane, common)  # other ranks may have completed it
        self._interrupted = number
        self._first_step_start = min(self._first_step_start, start)
        self._fill(lane, records, common)
        return lane

    def outside(self, records: list[Timed], step_start: float | None) -> None:
        """Write work that belongs to no step."""
        setup_end = self._setup_end(step_start)
        records = [r for r in lanes.unwritten(records) if not self._under_users_span(r)]
        setup = [r for r in records if r.start < setup_end]
        if setup or not self._spent[self.ids(names.SETUP)[0]]:
            self._setup(setup, min(perf_counter(), setup_end))
        if rest := [r for r in records if not r.written]:
            self._interval(rest)

    def interrupted_outside(
        self, start: float, failure: Failure | None, notes: Attributes
    ) -> Planned:
        now = perf_counter()
        self._force_next_interval = True
        lane = None if now < self._setup_end(None) else self._interval([], start)
        lane = lane or self._setup([], now, start)
        self._force_next_interval = True  # what follows shows that the job went on
        lane.attributes.update(notes)
        lane.failure = failure
        return lane

    def stall(self, lane: Planned, start: float, details: Attributes) -> None:
        shared = {name: lane.attributes[name] for name in _STALL_SHARES if name in lane.attributes}
        details = {**details, **shared, **self._identity.placement(), **self._common()}
        ids = lane.trace_id, self._writer.new_id(), lane.span_id
        self.outbox.append(Planned(names.STALL, *ids, start, perf_counter(), details, forced=True))

    def standalone(self, name: str, start: float, end: float, details: Attributes) -> Planned:
        """A span that is a trace of its own."""
        ids = self._writer.new_id(128), self._writer.new_id(), 0
        plan = Planned(name, *ids, start, end, {**details, **self._common()})
        self.outbox.append(plan)
        return plan

    def exit(self, failure: Failure | None, notes: Attributes) -> None:
        now = perf_counter()
        details = {**notes, **self._take_history(), **self._identity.placement()}
        plan = self.standalone(names.RANK_EXIT, now, now, details)
        plan.failure, plan.forced = failure, True

    def supersede(self, provisional: Identity) -> None:
        """Close what this rank wrote under an id of its own, or it would look like a hung run."""
        now = perf_counter()
        details = {**provisional.placement(), names.ATTEMPT_SUCCESSOR: self._identity.attempt_id}
        plan = self.standalone(names.RANK_EXIT, now, now, {})
        plan.attributes, plan.forced = {**details, **provisional.span_attributes()}, True

    def write_late(self, now: float, *, everything: bool) -> None:
        """Operations that outlived their step."""
        waiting = []
        for record, plan in self._late:
            given_up = now - record.start > _LATE_S and not getattr(record, "in_flight", True)
            if everything or given_up or (record.end and not record.device_pending):
                self.outbox.append(lanes.complete(record, plan, now))
            else:
                waiting.append((record, plan))
        self._late = waiting

    def _outside_of_untraced(self, records: list[Timed]) -> None:
        """A checkpoint or a new group is too rare to lose with the step that it fell in."""
        if notable := [r for r in records if type(r) is Operation and r.end and not r.written]:
            self._interval(list(notable))

    def _setup_end(self, step_start: float | None) -> float:
        pending = float("inf") if step_start is None else step_start
        return min(self._first_step_start, pending, self._began + SETUP_S)

    def _setup(self, records: list[Timed], end: float, start: float | None = None) -> Planned:
        trace_id, common = self.ids(names.SETUP)[0], self._common()
        first = not self._spent[trace_id]
        if start is None:
            start = min((r.start for r in records), default=min(self._began, end))
            end = max((r.end or end for r in records), default=end)
        lane = self._lane(trace_id, start, end, {}, common, forced=True)
        lane.parent_id = self._root(names.SETUP, 0, lane, {**self._recorder.facts, **common})
        room = lanes.MOST_SPANS - self._spent[trace_id] - 1
        if first or room > 0 or not records:
            self._fill(lane, records[: max(room, 0)], common)  # the rest go to intervals
        return lane

    def _interval(self, records: list[Timed], start: float | None = None) -> Planned | None:
        number, self._intervals = self._intervals, self._intervals + 1
        trace_id, root_id = self._identity.ids(names.INTERVAL, number, self._identity.rank)
        common, now = self._common(), perf_counter()
        notable = any(r.failure or type(r) is Operation for r in records)
        forced = self._force_next_interval or (notable and self._notable.allows())
        self._force_next_interval = False
        scheduled = self._settings.schedules(number)
        if not (forced or (scheduled and self._writer.samples(trace_id, names.INTERVAL, common))):
            return None
        start = min(r.bounds()[0] for r in records) if start is None else start
        end = max((r.bounds()[1] or now for r in records), default=now)
        self.outbox.append(
            Planned(names.INTERVAL, trace_id, root_id, 0, start, end, common, forced=forced)
        )
        self._spent[trace_id] += 1
        lane = self._lane(trace_id, start, end, {}, common, forced)
        lane.parent_id = root_id
        self._fill(lane, records, common)
        del self._spent[trace_id]
        return lane

    def _under_users_span(self, record: Timed) -> bool:
        parent = record.parent
        if parent is None or self._spent[parent.trace_id] >= lanes.MOST_SPANS:
            return False
        self._spent[parent.trace_id] += 1
        if len(self._spent) > 4096:
            setup_id = self.ids(names.SETUP)[0]
            self._spent = Counter({setup_id: self._spent[setup_id]})
        ids = parent.trace_id, self._writer.new_id(), parent.span_id
        plan = Planned(record.name, *ids, 0, 0, self._common())
        self._post([lanes.complete(record, plan, perf_counter())])
        return True

    def _root(self, kind: str, number: int, lane: Planned, common: Attributes) -> int:
        """The first rank of each part writes its root, once. Returns the root's id."""
        identity, size = self._identity, self._settings.trace_ranks
        trace_id, root_id = self.ids(kind, number)
        if not self._spent[trace_id] and (not identity.agreed or identity.rank % size == 0):
            root = Planned(kind, trace_id, root_id, 0, lane.start, lane.end, common, lane.failure)
            root.forced = lane.forced
            if identity.agreed and identity.world_size > size:
                own, parts = identity.rank // size, -(-identity.world_size // size)
                root.links = [self.ids(kind, number, p) for p in {0, (own + 1) % parts} - {own}]
            self.outbox.append(root)
            self._spent[trace_id] += 1
        return root_id

    def _lane(
        self,
        trace_id: int,
        start: float,
        end: float,
        details: Attributes,
        common: Attributes,
        forced: bool,
    ) -> Planned:
        if names.STEP_NUMBER in common:
            details = {**self._take_history(), **details}
        details = {
            **details,
            names.FORMAT: names.FORMAT_VERSION,
            **self._identity.placement(),
            **common,
        }
        name = names.lane(self._identity.rank)
        return Planned(name, trace_id, self._writer.new_id(), 0, start, end, details, forced=forced)

    def _fill(
        self,
        lane: Planned,
        records: list[Timed],
        common: Attributes,
        *,
        shed: int = 0,
        wait: bool = False,
    ) -> None:
        room = lanes.MOST_SPANS - self._spent[lane.trace_id] - 1
        kept = lanes.keep(lanes.unwritten(records), room, lane, shed)
        self._spent[lane.trace_id] += len(kept) + 1
        plans, now = [lane], perf_counter()
        for record, plan in lanes.children(lane, kept, common, self._writer.new_id):
            if wait and not record.end and isinstance(record, Collective | Operation):
                self._late.append((record, plan))
            else:
                plans.append(lanes.complete(record, plan, now))
        self._post(plans, urgent=lane.forced)

    def _post(self, plans: list[Planned], *, urgent: bool = False) -> None:
        if len(self.outbox) + len(self._late) > _MOST_PLANNED * (2 if urgent else 1):
            guard.dropped["spans"] += len(plans)
        else:
            self.outbox.extend(plans)

    def _common(self, number: int | None = None, global_number: int | None = None) -> Attributes:
        common = self._identity.span_attributes()
        if number is not None:
            common[names.STEP_NUMBER] = number
        if global_number is not None:
            common[names.STEP_GLOBAL] = global_number
        return common

    def _take_history(self) -> Attributes:
        taken = attributes.of_history(self.history)
        self.history.clear()
        return taken

    def _lane_id(self, number: int) -> int:
        return self._identity.ids("lane", number, self._identity.rank)[1]

    def _ask_sampler(self, number: int) -> bool:
        return self._writer.samples(
            self.ids(names.STEP, number)[0], names.STEP, self._common(number)
        )

    def _is_slow(self, duration: float) -> bool:
        recent = self._durations
        slow = len(recent) >= 3 and duration > recent[-1] + _SLOW_BY_S
        slow = slow and duration > 2 * statistics.median(recent) + _SLOW_BY_S
        recent.append(duration)
        return slow
