"""Plans the roots and `rank N` spans of the steps and other work that become traces."""

from __future__ import annotations

from collections import Counter, deque
from operator import attrgetter

from torch_otel.capture import guard
from torch_otel.capture.recorder import Recorder
from torch_otel.model import names, outline
from torch_otel.model.identity import Identity
from torch_otel.model.records import Attributes, Failure, Thread
from torch_otel.process.spans import attributes, rank_spans
from torch_otel.process.spans.sampling import Sampling
from torch_otel.process.spans.writer import Planned, SpanWriter
from torch_otel.process.steps import outlining
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.measuring import Figures
from torch_otel.process.steps.step_rows import StepRows
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.work import Collective, Position, Work

SETUP_S = 60.0
_LATE_S = 60.0
_SHARED_FOR_S = 60.0
_MOST_PLANNED = 20_000
_STALL_SHARES = (names.STEP_NUMBER, names.STEP_GLOBAL)


class Traces:
    """Fills `outbox` with spans for the worker to write. Only our thread uses it."""

    def __init__(
        self, recorder: Recorder, writer: SpanWriter, sampling: Sampling, device: DeviceTimes
    ) -> None:
        self.outbox: deque[Planned] = deque()
        self.rows = StepRows()
        self.facts: Attributes = {}
        self.driver: Thread | None = None
        """The spans of any other thread say which thread they are from."""
        self._recorder, self._writer, self._device = recorder, writer, device
        self._sampling, self._ids = sampling, sampling.ids
        self._now = recorder.clock.now
        self._began = self._now()
        self._first_step_start = float("inf")
        self._intervals, self._progress_at = 0, 0.0
        self._interrupted: int | None = None
        self._force_next_interval = False
        self._spent: Counter[int] = Counter()
        """Spans so far in the traces that are written in several goes, by trace id."""
        self._late: list[tuple[Work, Planned]] = []

    @property
    def _identity(self) -> Identity:
        return self._recorder.identity

    def step(self, step: ClosedStep, figures: Figures) -> tuple[int, int] | None:
        """Returns the ids of the step's lane if it is traced."""
        sampling, number, failure = self._sampling, step.number, step.first.failure
        self._first_step_start = min(self._first_step_start, step.start)
        scheduled = sampling.is_scheduled(number)
        failed = failure is not None or any(map(attrgetter("failure"), step.work))
        forced = self._interrupted == number or (failed and sampling.traces_as_failed())
        slow = sampling.traces_as_slow(number, figures.duration, traced=scheduled or forced)
        if not (scheduled or forced or slow):
            return None
        common = self._common(number, step.first.global_offset)
        details = attributes.of_step(step, figures)
        trace_id = self._ids(names.STEP, number)[0]
        lane = self._lane(trace_id, figures.start, figures.end, details, common, forced)
        lane.span_id, lane.failure = sampling.lane_id(number), failure
        if scheduled:
            root_id = self._root(names.STEP, number, lane, common)
            lane.parent_id = 0 if failure else root_id
        if outlined := outlining.outline(step, figures, self._device.place):
            lane.attributes[names.STEP_OUTLINE] = outline.pack(outlined)
        if figures.on_device:
            for work in step.work:
                if work.thread is step.thread:
                    self._device.place_work(work)
        self._fill(lane, step.work, common, step.thread, shed=step.shed, wait=True)
        self._spent.pop(lane.trace_id, None)
        return lane.trace_id, lane.span_id

    def rare_work(self, operations: list[Work]) -> None:
        """A checkpoint or a new group is too rare to lose with the untraced step that it fell in."""
        self._interval(operations)

    def interrupted_step(
        self,
        position: Position,
        start: float,
        done: list[Work],
        failure: Failure | None,
        notes: Attributes,
    ) -> Planned:
        """Write what a step has done so far, since it may never end."""
        number = position.number
        common = self._common(number, position.global_offset)
        details = {**notes, names.STEP_PARTIAL: True}
        trace_id = self._ids(names.STEP, number)[0]
        lane = self._lane(trace_id, start, self._now(), details, common, forced=True)
        lane.failure = failure
        if self._sampling.is_scheduled(number):
            self._root(names.STEP, number, lane, common)  # other ranks may have completed it
        self._interrupted = number
        self._first_step_start = min(self._first_step_start, start)
        self._place(done)
        self._fill(lane, done, common, self.driver)
        return lane

    def outside(self, pieces: list[Work], step_start: float | None) -> None:
        """Write work that belongs to no step."""
        setup_end = self._setup_end(step_start)
        self._place(pieces)
        pieces = [r for r in rank_spans.unwritten(pieces, None) if not self._under_users_span(r)]
        setup = [r for r in pieces if r.start < setup_end]
        if setup or not self._spent[self._ids(names.SETUP)[0]]:
            self._setup(setup, min(self._now(), setup_end))
        if rest := [r for r in pieces if not r.written]:
            self._interval(rest)

    @property
    def is_interval_due(self) -> bool:
        """Whether the next ordinary work outside steps is to be traced."""
        return self._force_next_interval or self._recorder.settings.schedules(self._intervals)

    def pass_over_interval(self) -> None:
        self._intervals += 1

    def interrupted_outside(
        self, start: float, failure: Failure | None, notes: Attributes
    ) -> Planned:
        now = self._now()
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
        self.outbox.append(Planned(names.STALL, *ids, start, self._now(), details, forced=True))

    def standalone(self, name: str, start: float, end: float, details: Attributes) -> Planned:
        """A span with no parent and no children."""
        ids = self._shared_trace(names.PROGRESS), self._writer.new_id(), 0
        plan = Planned(name, *ids, start, end, {**details, **self._common()})
        self.outbox.append(plan)
        return plan

    def _shared_trace(self, kind: str) -> int:
        """Ranks' bookkeeping shares a trace for a minute, or it would bury the steps in a search."""
        return self._ids(kind, int((self._now() - self._began) / _SHARED_FOR_S))[0]

    def exit(self, failure: Failure | None, notes: Attributes) -> None:
        now = self._now()
        details = {**notes, **self.rows.take(), **self._placement()}
        plan = self.standalone(names.RANK_EXIT, now, now, details)
        plan.failure, plan.forced = failure, True

    def progress(self, *, at_once: bool = False) -> None:
        """The figures that have waited long for a traced step, so that a kill loses few."""
        every, untold = self._recorder.settings.progress_every, self.rows.untold
        is_due = every and untold and self._now() - max(untold[0], self._progress_at) >= every
        if untold and (is_due or at_once):
            self._progress_at = self._now()
            details = {**self.rows.take(brief=True), **self._placement()}
            self.standalone(names.PROGRESS, *untold, details).forced = True

    def _placement(self) -> Attributes:
        return {**self._identity.placement(), **self._identity.launch()}

    def supersede(self, provisional: Identity) -> None:
        """Close what this rank wrote under an id of its own, or it would look like a hung run."""
        now = self._now()
        details = {**provisional.placement(), names.ATTEMPT_SUCCESSOR: self._identity.attempt_id}
        plan = self.standalone(names.RANK_EXIT, now, now, {})
        plan.trace_id = self._writer.new_id(128)
        plan.attributes, plan.forced = {**details, **provisional.span_attributes()}, True

    def write_late(self, now: float, *, everything: bool) -> None:
        """Operations that outlived their step."""
        waiting = []
        for work, plan in self._late:
            given_up = now - work.start > _LATE_S and not getattr(work, "in_flight", True)
            if everything or given_up or work.end:
                self.outbox.append(rank_spans.complete(work, plan, self.driver, now))
            else:
                waiting.append((work, plan))
        self._late = waiting

    def _place(self, pieces: list[Work]) -> None:
        for work in pieces:
            timed = isinstance(work, Collective) and work.device_seconds
            if timed or (work.thread is self.driver and self._device.knows(work.end)):
                self._device.place_work(work)

    def _setup_end(self, step_start: float | None) -> float:
        pending = float("inf") if step_start is None else step_start
        return min(self._first_step_start, pending, self._began + SETUP_S)

    def _setup(self, pieces: list[Work], end: float, start: float | None = None) -> Planned:
        trace_id, common = self._ids(names.SETUP)[0], self._common()
        first = not self._spent[trace_id]
        if start is None:
            start = min((r.start for r in pieces), default=min(self._began, end))
            end = max((r.end or end for r in pieces), default=end)
        lane = self._lane(trace_id, start, end, {}, common, forced=True)
        lane.parent_id = self._root(names.SETUP, 0, lane, {**self.facts, **common})
        room = rank_spans.MOST_SPANS - self._spent[trace_id] - 1
        if first or room > 0 or not pieces:
            self._fill(
                lane, pieces[: max(room, 0)], common, self.driver
            )  # the rest go to intervals
        return lane

    def _interval(self, pieces: list[Work], start: float | None = None) -> Planned | None:
        number, self._intervals = self._intervals, self._intervals + 1
        trace_id, root_id = self._identity.ids(names.INTERVAL, number, self._identity.rank)
        if len(pieces) <= rank_spans.MOST_SPANS // _SHARED_FOR_S:  # too little to be worth a trace
            trace_id = self._shared_trace(names.INTERVAL)
        common, now = self._common(), self._now()
        notable = any(r.failure or r.kind == "operation" for r in pieces)
        forced = self._force_next_interval or (notable and self._sampling.traces_as_notable())
        self._force_next_interval = False
        if not (forced or self._sampling.traces_interval(number, trace_id, common)):
            return None
        start = min(r.bounds()[0] for r in pieces) if start is None else start
        end = max((r.bounds()[1] or now for r in pieces), default=now)
        self.outbox.append(
            Planned(names.INTERVAL, trace_id, root_id, 0, start, end, common, forced=forced)
        )
        self._spent[trace_id] += 1
        lane = self._lane(trace_id, start, end, {}, common, forced)
        lane.parent_id = root_id
        self._fill(lane, pieces, common, self.driver)
        del self._spent[trace_id]
        return lane

    def _under_users_span(self, work: Work) -> bool:
        parent = work.parent
        if parent is None or self._spent[parent[0]] >= rank_spans.MOST_SPANS:
            return False
        self._spent[parent[0]] += 1
        if len(self._spent) > 4096:
            setup_id = self._ids(names.SETUP)[0]
            self._spent = Counter({setup_id: self._spent[setup_id]})
        ids = parent[0], self._writer.new_id(), parent[1]
        plan = Planned(work.name, *ids, 0, 0, self._common())
        self._post([rank_spans.complete(work, plan, self.driver, self._now())])
        return True

    def _root(self, kind: str, number: int, lane: Planned, common: Attributes) -> int:
        """The first rank of each part writes its root, once. Returns the root's id."""
        identity, size = self._identity, self._recorder.settings.trace_ranks
        trace_id, root_id = self._ids(kind, number)
        if not self._spent[trace_id] and (not identity.agreed or identity.rank % size == 0):
            root = Planned(kind, trace_id, root_id, 0, lane.start, lane.end, common, lane.failure)
            root.forced = lane.forced
            if identity.agreed and identity.world_size > size:
                own, parts = identity.rank // size, -(-identity.world_size // size)
                root.links = [self._ids(kind, number, p) for p in {0, (own + 1) % parts} - {own}]
            if workflow := identity.workflow:
                root.links = [*root.links, (workflow[0], workflow[1])]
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
            details = {**self.rows.take(), **details}
        details = {
            **details,
            names.FORMAT: names.FORMAT_VERSION,
            **self._placement(),
            **common,
        }
        name = names.lane(self._identity.rank)
        return Planned(name, trace_id, self._writer.new_id(), 0, start, end, details, forced=forced)

    def _fill(
        self,
        lane: Planned,
        pieces: list[Work],
        common: Attributes,
        driver: Thread | None,
        *,
        shed: int = 0,
        wait: bool = False,
    ) -> None:
        room = rank_spans.MOST_SPANS - self._spent[lane.trace_id] - 1
        kept = rank_spans.keep(rank_spans.unwritten(pieces, driver), room, lane, shed)
        self._spent[lane.trace_id] += len(kept) + 1
        plans, now = [lane], self._now()
        for work, plan in rank_spans.children(lane, kept, common, self._writer.new_id):
            if wait and not work.end and work.kind != "phase":
                self._late.append((work, plan))
            else:
                plans.append(rank_spans.complete(work, plan, driver, now))
        self._post(plans, urgent=lane.forced)

    def _post(self, plans: list[Planned], *, urgent: bool = False) -> None:
        if len(self.outbox) + len(self._late) > _MOST_PLANNED * (2 if urgent else 1):
            guard.dropped["spans"] += len(plans)
        else:
            self.outbox.extend(plans)

    def _common(self, number: int | None = None, global_offset: int | None = None) -> Attributes:
        common = self._identity.span_attributes()
        if number is not None:
            common[names.STEP_NUMBER] = number
            if global_offset is not None:
                common[names.STEP_GLOBAL] = number + global_offset
        return common
