"""One turn of work: records in, planned spans and totals out. It has no thread of its own."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from time import perf_counter

from torch_otel import wait_counters
from torch_otel.capture import guard, memory
from torch_otel.capture.guard import guarded
from torch_otel.capture.recorder import Recorder
from torch_otel.model import names
from torch_otel.model.identity import Identity
from torch_otel.model.records import Attributes, Collective, Failure, LateItems, Phase, Step, Timed
from torch_otel.process import figures
from torch_otel.process.epochs import Epochs
from torch_otel.process.spans import Planned, SpanWriter
from torch_otel.process.timeline import HOLD_S, Timeline
from torch_otel.process.totals import Point, Totals
from torch_otel.process.traces import Traces
from torch_otel.process.watchdog import Watchdog

_FAILED_CALL_HOLD_S = 1.0


class Reducer:
    def __init__(self, recorder: Recorder, writer: SpanWriter) -> None:
        self.totals = Totals()
        self.traces = Traces(recorder, writer)
        self.exited = False
        self._recorder = recorder
        self._timeline = Timeline()
        self._epochs = Epochs(self.traces, self.totals)
        self._watchdog = Watchdog(recorder, self.totals)
        self._previous_end: float | None = None
        self._outside_written_at = self._waits_written_until = 0.0
        self._final_waits: list[wait_counters.Reading] = []
        self._stalled: tuple[float, Planned] | None = None
        self._provisional: Identity | None = None
        """Under which it exported before the ranks had agreed on an id."""
        self._superseded: Identity | None = None

    def turn(self, *, everything: bool = False) -> bool:
        """Returns whether it planned a stall, which must not wait behind other spans."""
        now = perf_counter()
        step_start = self._recorder.steps.pending_start()  # read first: the step may end meanwhile
        self._take_records()
        identity = self._close_provisional_run()
        stalled = self._watchdog.due(now)
        everything = everything or stalled
        if everything or not self._recorder.joining or self._timeline.next_number:
            self._write_steps(now, everything)
            self._write_outside(now, step_start, everything)
            self._write_failed_calls(now)
        if stalled:
            self._write_stall()
        if self.traces.outbox and not identity.agreed:
            self._provisional = identity
        return stalled

    @guarded
    def exit(self, failure: Failure | None, notes: Attributes) -> None:
        if self.exited:
            return
        self._final_waits = list(wait_counters.read_all())
        self.exited = True
        self.turn(everything=True)
        timeline = self._timeline
        if failure or any(record.failure and not record.written for record in timeline.open):
            self._interrupt(failure, notes, final=True)
        timeline.outside += [record for record in timeline.open if type(record) is not Phase]
        timeline.open = []
        self.traces.outside(timeline.take_outside(unfinished_too=True), None)
        self.traces.write_late(perf_counter(), everything=True)
        self._epochs.close()
        self.traces.exit(failure, notes)

    def points(self) -> Iterator[Point]:
        identity = self._recorder.identity.attributes()
        for metric, value, labels in self._own_points():
            yield metric, value, {**labels, **identity}
        if old := self._superseded:  # or alerts would take it for a stalled, silent rank
            yield names.RANK_INFO, 0, {**old.placement(), **old.attributes()}

    def _close_provisional_run(self) -> Identity:
        """Returns the identity as it is now, which the training thread may change at any time."""
        identity, old = copy.copy(self._recorder.identity), self._provisional
        if old and identity.agreed:
            self._provisional = None
            if old.attempt_id != identity.attempt_id:
                self._superseded = old
                self.traces.supersede(old)
        return identity

    def _own_points(self) -> Iterator[Point]:
        recorder = self._recorder
        yield from self.totals.points()
        yield names.RANK_INFO, int(not self.exited), recorder.identity.placement()
        if not self.exited:
            yield from self._watchdog.points()
        reading = memory.read(recorder.device.memory)
        for metric, sizes in (
            (names.MEMORY_USAGE, reading.usage),
            (names.MEMORY_LIMIT, reading.limit),
        ):
            for kind, size in sizes.items():
                yield metric, size, {names.MEMORY_KIND: kind}
        for metric, values in recorder.gauges.copy().items():
            for labels, value in values.copy().items():
                yield metric, value, dict(labels)
        for counter in self._final_waits if self.exited else wait_counters.read_all():
            name = {names.WAIT_COUNTER_NAME: counter.name}
            yield names.WAIT_CALLS, counter.calls, name
            yield names.WAIT_TIME, counter.seconds, name
            yield names.WAIT_ACTIVE, counter.active, name
        for kind, count in {"spans": 0, **guard.dropped}.items():  # a rate needs the zero first
            yield names.DROPPED, count, {names.DROPPED_KIND: kind}
        for part, count in dict(guard.errors).items():
            yield names.ERRORS, count, {names.ERROR_PART: part}

    @guarded
    def _take_records(self) -> None:
        inbox, timeline = self._recorder.inbox, self._timeline
        calls: list[Collective] = []
        latest: Timed | None = None
        for _ in range(len(inbox)):
            record = inbox.popleft()
            if type(record) is Collective:
                calls.append(record)
                timeline.open.append(record)
            elif type(record) is Step:
                timeline.add_step(record)
            elif type(record) is LateItems:
                if not timeline.add_items(record):
                    self._count_after_the_fact(record)
            else:
                timeline.open.append(record)
                if record.name == "data" and record.end <= self._waits_written_until:
                    record.written = True  # with a stall, before its step had claimed it
                elif record.name in ("gc", "wait"):
                    continue  # we collect garbage too, and a wait may have ended in a timeout
            latest = record
        self.totals.add_calls(calls)
        self._watchdog.recent.extend(calls)
        if latest:
            self._watchdog.note_progress(
                latest.start if latest.failure else max(latest.start, latest.end)
            )
        for call in self.totals.settle():
            if not call.failure:
                self._watchdog.note_progress(call.end)
            elif call.outlived_untraced_step:
                timeline.outside.append(call)

    def _count_after_the_fact(self, late: LateItems) -> None:
        """Its step is written, with the inferred samples, and a counter can't take those back."""
        items = dict(late.items)
        if "samples" in items:
            items["samples"] = max(items["samples"] - late.step.inferred_samples, 0)
        self.totals.add_items(late.step.mode, items)

    @guarded
    def _write_steps(self, now: float, everything: bool) -> None:
        for closed in self._timeline.ready_steps(now, everything=everything):
            step, end = closed.step, closed.bounds()[1]
            measured = figures.measure(closed, self._previous_end)
            self._previous_end = end
            lane = self.traces.step(closed, measured)
            if lane is None:
                for call in self.totals.unfinished:
                    call.outlived_untraced_step |= step.start <= call.start <= step.end
            if not step.joined and not step.failure:
                self.totals.add_step(step.mode, measured)
                if step.epoch:
                    self._epochs.add_step(step.epoch, end, measured.items, lane)
        epoch, held = self._epochs.current, self._timeline.held
        if epoch and 0 < epoch.end < now and not (held and held[0].step.epoch is epoch):
            self._epochs.close()
        self.traces.write_late(now, everything=False)

    @guarded
    def _write_outside(self, now: float, step_start: float | None, everything: bool) -> None:
        timeline = self._timeline
        timeline.release(now, step_start, everything=everything)
        if everything or (timeline.outside and now - self._outside_written_at >= HOLD_S / 2):
            self._outside_written_at = now
            first_held = timeline.held[0].step.start if timeline.held else step_start
            self.traces.outside(timeline.take_outside(), first_held)

    @guarded
    def _write_failed_calls(self, now: float) -> None:
        """A job may catch a timeout and never finish the step."""
        for record in self._timeline.open:
            if record.failure and not record.written and 0 < record.end < now - _FAILED_CALL_HOLD_S:
                self._interrupt(None, {})
                return

    @guarded
    def _write_stall(self) -> None:
        since = self._watchdog.progress_at
        if self._stalled is None or self._stalled[0] != since:
            self._stalled = since, self._interrupt(None, {}, next_step=True)
        self.traces.stall(self._stalled[1], since, self._watchdog.describe())

    def _interrupt(
        self,
        failure: Failure | None,
        notes: Attributes,
        *,
        final: bool = False,
        next_step: bool = False,
    ) -> Planned:
        """Write the work under way. With `next_step`, a gap counts as the step that it delays."""
        steps, timeline = self._recorder.steps, self._timeline
        start, waits = steps.pending_start(), steps.pending_waits()
        if start is None and waits and steps.has_optimizer:
            start = waits[0].start
        if (
            start is None
            and steps.last
            and (next_step or not (steps.feeds.current or steps.explicit))
        ):
            start = steps.last.end
        records = [record for record in timeline.open if record.end or final]
        if start is None:
            self.traces.outside([r for r in records if type(r) is not Phase], None)
            for record in records:
                record.written = True
            return self.traces.interrupted_outside(self._watchdog.progress_at, failure, notes)
        records += [
            Phase("data", w.start, w.end) for w in waits if w.end > self._waits_written_until
        ]
        self._waits_written_until = waits[-1].end if waits else self._waits_written_until
        return self.traces.interrupted_step(steps.number, start, records, failure, notes)
