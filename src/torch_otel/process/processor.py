"""One turn of work: the tape in, planned spans and totals out. It has no thread of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from torch_otel.capture import guard, wait_counters
from torch_otel.capture.guard import guarded
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.system import cpu, memory
from torch_otel.model import names
from torch_otel.model.identity import Identity
from torch_otel.model.records import Attributes, Failure
from torch_otel.process.accounts import Accounts
from torch_otel.process.metrics.series import Point
from torch_otel.process.own_threads import Slices
from torch_otel.process.spans.sampling import Sampling
from torch_otel.process.spans.traces import Traces
from torch_otel.process.spans.writer import Planned, SpanWriter
from torch_otel.process.stalls import describing, idleness
from torch_otel.process.stalls.watchdog import Prober, Watchdog
from torch_otel.process.state import Pause, RankState
from torch_otel.process.steps.memory_trend import MemoryTrend
from torch_otel.process.steps.timeline import HOLD_S, ClosedStep, awaits_device
from torch_otel.process.tail import Tail
from torch_otel.process.work import SHOWN_ANYWHERE, Position, Work

_FAILED_CALL_HOLD_S = 1.0
_MAY_BE_IDLE_AFTER_S = 5.0
_QUIET_S = 0.25


class Processor:
    """Turns the tape into telemetry. The `Worker` makes sure that one thread at a time calls it."""

    def __init__(
        self, recorder: Recorder, writer: SpanWriter, wake: Callable[[], object] = lambda: None
    ) -> None:
        """`wake` asks for a turn soon."""
        settings, self._now = recorder.settings, recorder.clock.now
        self.state = RankState(
            device_timing=settings.device_timing_every > 0, with_code=settings.stack_sample_rate > 0
        )
        self.state.run_notes.update(cpu.cores())
        self._memory = MemoryTrend()
        self.totals = self.state.totals
        self.sampling = Sampling(recorder, writer.samples)
        self.traces = Traces(recorder, writer, self.sampling, self.state.device)
        self._accounts = accounts = Accounts(recorder, self.state, self.traces, self.sampling)
        self.stack_samples, self.host_counters = accounts.stack_samples, accounts.host_counters
        self.traces.facts, self.traces.rows.notes = self.state.facts, self.state.run_notes
        self.traces.rows.long_summaries = [self.state.calls.layout.attributes]
        self.traces.rows.segments = self.state.segments
        self.traces.rows.summaries = [
            self.totals.by_group.attributes,
            self.state.interruptions.attributes,
            self.state.observations.attributes,
            self.stack_samples.attributes,
            accounts.budget.attributes,
            accounts.flops.attributes,
            self._memory.attributes,
        ]
        self.exited = False
        self._recorder, self._timeline = recorder, self.state.timeline
        self._tail = Tail()
        self._prober = Prober(recorder.device.probe, wake)
        self._watchdog = Watchdog(self.state, settings.stall_timeout, self._now(), self._ask_device)
        self._outside_written_at = 0.0
        self._final_waits: list[wait_counters.Reading] = []
        self._stalled: tuple[float, Planned] | None = None
        self._provisional: Identity | None = None
        """Under which it exported before the ranks had agreed on an id."""
        self._superseded: Identity | None = None

    @property
    def is_settled(self) -> bool:
        """Whether telemetry may go out. While ranks join, the run id may yet change."""
        return not self._recorder.identity.joining or self._recorder.steps_are_final

    @property
    def stall_timeout(self) -> float:
        return self._watchdog.timeout

    def turn(self, *, everything: bool = False, up_to_date: bool = False) -> bool:
        """Returns whether it planned a stall, which must not wait behind other spans.

        It leaves the tape's tail unread unless the totals are to be `up_to_date`.
        """
        now, state = self._now(), self.state
        self.host_counters.read_queue(now)
        self._read_tape(now, to_its_end=everything or up_to_date)
        self.traces.driver = state.driver
        if not self.exited:
            self._memory.note(now, state.position.number, self._recorder.device.memory)
            self._look_for_idleness(now)
        identity = self._close_provisional_run()
        stalled = not self.exited and self._watchdog.due(now)
        if now - self._watchdog.progress_at > _QUIET_S:
            self.host_counters.read_activity(now)
        everything = everything or stalled
        self._write_steps(now, everything)
        if everything or self.is_settled:
            self._write_outside(now, everything)
            self._write_failed_calls(now)
            if not self.exited:
                self.traces.progress(at_once=everything)
        if box := self._recorder.tape.black_box:
            box.beat(self.stall_timeout)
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
        if failure or any(work.failure and not work.written for work in timeline.open):
            self._interrupt(failure, notes, final=True)
        timeline.outside += [work for work in timeline.open if work.kind in SHOWN_ANYWHERE]
        timeline.open = []
        self.traces.outside(timeline.take_outside(0.0, unfinished_too=True), None)
        self.traces.write_late(self._now(), everything=True)
        self._accounts.epochs.close()
        self._accounts.budget.close(self._now())
        self.stack_samples.close()
        self.state.observations.close()
        in_step, launched = self.state.position.start is not None, self._recorder.identity.launched
        trail = self.state.trail.as_text(in_step=in_step, launched=launched)
        self.traces.exit(failure, {**notes, names.TRAIL: trail})

    def was_suspended(self, seconds: float) -> None:
        """Until just now."""
        now = self.state.resumed_at = self._now()
        self.state.pauses.append(Pause(now - seconds, now, is_idle=False))
        self.stack_samples.skip(seconds)

    def points(self) -> Iterator[Point]:
        identity = self._recorder.identity.attributes()
        for metric, value, labels in self._own_points():
            yield metric, value, {**labels, **identity}
        if old := self._superseded:  # or alerts would take it for a stalled, silent rank
            yield names.RANK_INFO, 0, {**old.placement(), **old.attributes()}

    def _read_tape(self, now: float, *, to_its_end: bool) -> None:
        state, tail = self.state, self._tail
        state.take(tail.add(self._recorder.tape.take()))
        self.stack_samples.add_from_workers(self.host_counters.read_loaders(now))
        self._read_steps(now)
        oldest = tail.steps[0].ended if tail.steps else self._timeline.last
        patience = min(HOLD_S, (self.stall_timeout or math.inf) / 2)
        if to_its_end or not (oldest and now - oldest.end < patience and tail.may_wait):
            for entries in tail.take_all():
                state.take(entries)
        elif tail.steps and state.idle_since is None:
            state.note_progress(oldest.thread, tail.steps[-1].ended.end)
        state.calls.device_moved()
        state.calls.add_to_totals()

    def _read_steps(self, now: float) -> None:
        """A plain step waits for the next and for the device, and may then be summed."""
        state, steps, accounts, is_at_rest = self.state, self._tail.steps, self._accounts, False
        slices = Slices()
        while steps:
            slices.rest_if_due()
            if steps[0].is_plain and (
                len(steps) == 1 or awaits_device(steps[0].ended, state.device.reached)
            ):
                break
            step = steps.popleft()
            may_sum = (
                step.is_plain and steps[0].is_plain and (is_at_rest or self._comes_to_rest(now))
            )
            if not (is_at_rest := bool(may_sum and accounts.sums(step.entries))):
                accounts.settle()
                state.take(step.entries)
        accounts.settle()

    def _comes_to_rest(self, now: float) -> bool:
        """Writes the steps that we hold as objects. True if nothing is then left for the next one."""
        state, timeline = self.state, self._timeline
        state.calls.device_moved()
        self._write(timeline.ready_steps(now, state.device.reached, is_followed=True))
        is_paused = state.pauses or state.idle_since is not None
        return (
            self._recorder.steps_are_final
            and timeline.is_empty
            and not (timeline.held or is_paused)
        )

    def _look_for_idleness(self, now: float) -> None:
        state, since = self.state, self._watchdog.progress_at
        is_quiet = now - since >= min(self.stall_timeout or math.inf, _MAY_BE_IDLE_AFTER_S)
        if (
            is_quiet
            and state.idle_since is None
            and idleness.has_left_its_loop(state, self._recorder)
        ):
            state.idle_since = since

    def _ask_device(self) -> bool:
        if has_marks := self._recorder.device.last_mark > 0:
            self._prober.start()
        return has_marks

    def _close_provisional_run(self) -> Identity:
        identity, old = self._recorder.identity, self._provisional
        if old and identity.agreed:
            self._provisional = None
            if old.attempt_id != identity.attempt_id:
                self._superseded = old
                self.traces.supersede(old)
        return identity

    def _own_points(self) -> Iterator[Point]:
        recorder, watchdog = self._recorder, self._watchdog
        yield from self.totals.points(self._now())
        yield from self._accounts.budget.points()
        yield from self._accounts.flops.points()
        yield names.RANK_INFO, int(not self.exited), recorder.identity.placement()
        if not self.exited:
            since = watchdog.progress_at
            yield from describing.points(
                self.state, recorder, self._now(), since, has_left=watchdog.has_left
            )
        reading = memory.read(recorder.device.memory)
        for metric, sizes in zip((names.MEMORY_USAGE, names.MEMORY_LIMIT), reading, strict=True):
            for kind, size in sizes.items():
                yield metric, size, {names.MEMORY_KIND: kind}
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
    def _write_steps(self, now: float, everything: bool) -> None:
        state, timeline = self.state, self._timeline
        if everything and not self.exited:
            ready = timeline.finished_steps(state.device.reached)
        else:
            ready = timeline.ready_steps(
                now, state.device.reached, everything=everything, is_followed=bool(self._tail.steps)
            )
        self._write(ready)
        self._accounts.count_late_items()
        epochs, next_step = self._accounts.epochs, timeline.held[0].first if timeline.held else None
        if not next_step and self._tail.steps:
            next_step = self._tail.steps[0].ended
        if epochs.has_ended and not (next_step and next_step.epoch is epochs.current):
            epochs.close()
        self.traces.write_late(now, everything=False)

    def _write(self, steps: list[ClosedStep]) -> None:
        state = self.state
        self.traces.driver = state.driver
        while state.ended_epochs:
            ended = state.ended_epochs.pop(0)
            self._accounts.epochs.note_end(ended.epoch, ended.time)
        for step in steps:
            self._recorder.steps_are_final = True
            state.calls.add_to_totals()  # a traced step tells of the calls so far
            self._accounts.add(step)

    @guarded
    def _write_outside(self, now: float, everything: bool) -> None:
        state, timeline = self.state, self._timeline
        timeline.outside += state.calls.failed_late
        state.calls.failed_late.clear()
        timeline.release(now, state.step_start, state.driver, everything=everything)
        has_any = timeline.outside or self._accounts.summed_outside
        if everything or (has_any and now - self._outside_written_at >= HOLD_S / 2):
            if self._accounts.summed_outside and not (
                timeline.outside or self.traces.is_interval_due
            ):
                self.traces.pass_over_interval()
            self._outside_written_at, self._accounts.summed_outside = now, False
            first_held = timeline.held[0].start if timeline.held else state.step_start
            reached = float("inf") if everything else max(state.device.reached, now - 30)
            self.traces.outside(timeline.take_outside(reached), first_held)

    @guarded
    def _write_failed_calls(self, now: float) -> None:
        """A job may catch a timeout and never finish the step."""
        for work in self._timeline.open:
            recent = not 0 < work.end < now - _FAILED_CALL_HOLD_S
            shown = work.kind != "phase" or work.thread is self.state.driver
            if work.failure and shown and not (work.written or recent):
                self._interrupt(None, {})
                return

    @guarded
    def _write_stall(self) -> None:
        since = self._watchdog.progress_at
        if self._stalled is None or abs(self._stalled[0] - since) > 0.001:
            self._stalled = since, self._interrupt(None, {}, next_step=True)
        details = describing.describe(self.state, self._recorder, self._now(), since)
        if (activity := self.host_counters.activity(since)) is not None:
            details[names.STALL_CPU] = activity
        self.traces.stall(self._stalled[1], since, details)

    def _interrupt(
        self,
        failure: Failure | None,
        notes: Attributes,
        *,
        final: bool = False,
        next_step: bool = False,
    ) -> Planned:
        """Write the work under way. With `next_step`, a gap counts as the step that it delays."""
        state, timeline, last = self.state, self._timeline, self._timeline.last
        if next_step and timeline.held:  # the host has gone on, and the device is stuck in this one
            step = timeline.held[0]
            position = Position(step.thread, step.number, step.start, step.first.global_offset)
            done = [work for work in step.work if 0 < work.end <= state.device.reached]
            return self.traces.interrupted_step(position, step.start, done, failure, notes)
        start, fetches = state.position.start, list(state.fetches)
        if start is None and fetches:
            start = fetches[0].start
        if start is None and last and (next_step or last.gap_is_work):
            start = last.end
        done = [work for work in timeline.open if work.end or final]
        if start is None:
            self.traces.outside([w for w in done if w.kind in SHOWN_ANYWHERE], None)
            for work in done:
                work.written = True
            return self.traces.interrupted_outside(self._watchdog.progress_at, failure, notes)
        done += [
            Work("phase", "data", fetch.start, fetch.end, fetch.site.thread)
            for fetch in fetches
            if fetch.end > state.fetches_written_until
        ]
        if fetches:
            state.fetches_written_until = fetches[-1].end
        return self.traces.interrupted_step(state.position, start, done, failure, notes)
