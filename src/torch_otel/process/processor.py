"""One turn of work: records in, planned spans and totals out. It has no thread of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from torch_otel.capture import guard, wait_counters
from torch_otel.capture.guard import guarded
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.system import cpu, memory
from torch_otel.model import names
from torch_otel.model.identity import Identity
from torch_otel.model.records import Attributes, Failure, Position
from torch_otel.process.flops import Flops
from torch_otel.process.host_counters import HostCounters
from torch_otel.process.metrics.budget import Budget
from torch_otel.process.metrics.series import Point
from torch_otel.process.spans.epochs import Epochs
from torch_otel.process.spans.sampling import Sampling
from torch_otel.process.spans.traces import Traces
from torch_otel.process.spans.writer import Planned, SpanWriter
from torch_otel.process.stalls import describing, idleness
from torch_otel.process.stalls.watchdog import Prober, Watchdog
from torch_otel.process.state import Pause, RankState
from torch_otel.process.steps import measuring
from torch_otel.process.steps.memory_trend import MemoryTrend
from torch_otel.process.steps.stack_samples import StackSamples
from torch_otel.process.steps.timeline import HOLD_S, ClosedStep
from torch_otel.process.work import SHOWN_ANYWHERE, Work, spelled_out

_FAILED_CALL_HOLD_S = 1.0
_MAY_BE_IDLE_AFTER_S = 5.0
_QUIET_S = 0.25


class Processor:
    """Turns records into telemetry. The `Worker` makes sure that one thread at a time calls it."""

    def __init__(
        self, recorder: Recorder, writer: SpanWriter, wake: Callable[[], object] = lambda: None
    ) -> None:
        """`wake` asks for a turn soon."""
        settings, self._now = recorder.settings, recorder.clock.now
        self.state = RankState(
            device_timing=settings.device_timing_every > 0, with_code=settings.stack_sample_rate > 0
        )
        self.state.run_notes.update(cpu.cores())
        self.stack_samples = StackSamples(recorder.clock, settings.stack_sample_rate)
        self._budget, self._memory = Budget(recorder.started_at), MemoryTrend()
        self._flops = Flops(self.state, settings.peak_flops)
        self.totals = self.state.totals
        self.sampling = Sampling(recorder, writer.samples)
        self.traces = Traces(recorder, writer, self.sampling, self.state.device)
        self.traces.facts, self.traces.rows.notes = self.state.facts, self.state.run_notes
        self.traces.rows.long_summaries = [self.state.calls.layout.attributes]
        self.traces.rows.segments, self.host_counters = (
            self.state.segments,
            HostCounters(self.state),
        )
        self.traces.rows.summaries = [
            self.totals.by_group.attributes,
            self.state.interruptions.attributes,
            self.state.observations.attributes,
            self.stack_samples.attributes,
            self._budget.attributes,
            self._flops.attributes,
            self._memory.attributes,
        ]
        self.exited = False
        self._recorder, self._timeline = recorder, self.state.timeline
        self._epochs = Epochs(self.traces, self.totals, recorder.clock)
        self._prober = Prober(recorder.device.probe, wake)
        self._watchdog = Watchdog(self.state, settings.stall_timeout, self._now(), self._ask_device)
        self._previous_end: float | None = None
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

    def turn(self, *, everything: bool = False) -> bool:
        """Returns whether it planned a stall, which must not wait behind other spans."""
        now, state = self._now(), self.state
        state.take(self._recorder.inbox)
        self.traces.driver = state.driver
        if not self.exited:
            self._memory.note(now, state.position.number, self._recorder.device.memory)
            self._look_for_idleness(now)
        self.host_counters.read_queue(now)
        self.stack_samples.add_from_workers(self.host_counters.read_loaders(now))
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
        if box := self._recorder.black_box:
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
        timeline.spell_out()
        if failure or any(work.failure and not work.written for work in timeline.open):
            self._interrupt(failure, notes, final=True)
        timeline.outside += [work for work in timeline.open if work.kind in SHOWN_ANYWHERE]
        timeline.open = []
        self.traces.outside(timeline.take_outside(0.0, unfinished_too=True), None)
        self.traces.write_late(self._now(), everything=True)
        self._epochs.close()
        self._budget.close(self._now())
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
        yield from self._budget.points()
        yield from self._flops.points()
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
            ready = timeline.ready_steps(now, state.device.reached, everything=everything)
        while state.ended_epochs:
            ended = state.ended_epochs.pop(0)
            self._epochs.note_end(ended.epoch, ended.time)
        for step in ready:
            self._recorder.steps_are_final = True
            self._write_step(step)
        self._count_late_items()
        next_step = timeline.held[0].first if timeline.held else None
        if self._epochs.has_ended and not (next_step and next_step.epoch is self._epochs.current):
            self._epochs.close()
        self.traces.write_late(now, everything=False)

    @guarded
    def _write_step(self, step: ClosedStep) -> None:
        state, first = self.state, step.first
        previous_end, self._previous_end = self._previous_end, step.end
        self._add_pauses(step, previous_end)
        samples = self.stack_samples.during(step, state.device)
        measured = measuring.measure(step, previous_end, state.device, [s.time for s in samples])
        self.stack_samples.count(samples, measured.doing, is_first=not step.number)
        self._budget.add_step(first.mode, measured)
        whole = not first.joined and not first.failure
        if whole:
            self._note_place(step)
            self._flops.add_step(measured, step.trainer_flops)
        host = self.host_counters.until(step.end)
        self.traces.rows.add_step(step.number, first.mode, measured, host, shadowed=first.joined)
        lane = self.traces.step(step, measured)
        if self.traces.rows.is_full:
            self.traces.progress(at_once=True)
        if lane is None:
            self._keep_what_outlives(step)
        if whole:
            self.totals.add_step(first.mode, measured, lane)
            if first.epoch:
                self._epochs.add_step(first.epoch, measured.end, measured.items, lane)
        state.device.forget_before(step.end)

    def _add_pauses(self, step: ClosedStep, previous_end: float | None) -> None:
        """One may reach into the next step, since its ends are known only roughly."""
        state = self.state
        for pause in [each for each in state.pauses.copy() if each.start < step.end]:
            step.ledger.activities["paused"].append(pause[:2])
            if pause.end <= step.end:
                state.pauses.remove(pause)
                if pause.is_idle and previous_end and step.number not in state.segments:
                    state.segments.append(step.number)

    def _note_place(self, step: ClosedStep) -> None:
        totals, rank = self.totals, self._recorder.identity.rank
        if stages := step.attributes.get(names.LOCAL_STAGES):
            totals.stage = min(stages)
        totals.counts_for_job = self.state.calls.layout.counts_for_job(rank, totals.stage)

    def _keep_what_outlives(self, untraced: ClosedStep) -> None:
        for call in self.state.calls.unfinished.values():
            call.outlived_untraced_step |= untraced.start <= call.start <= untraced.end
        operations = [w for w in untraced.work if w.kind == "operation" and not w.written]
        self._timeline.outside += [work for work in operations if not work.end]
        if finished := [work for work in operations if work.end]:
            self.traces.rare_work(finished)

    def _count_late_items(self) -> None:
        """Their step is written, with the inferred items, and a counter can't take those back."""
        while self.state.late_items:
            late = self.state.late_items.pop()
            assert late.ended is not None
            inferred = late.ended.inferred
            items = {u: max(n - inferred.get(u, 0), 0) for u, n in (late.items or {}).items()}
            self.totals.add_items(late.ended.mode, items)
            self.traces.rows.add_items(late.ended.mode, items)

    @guarded
    def _write_outside(self, now: float, everything: bool) -> None:
        state, timeline = self.state, self._timeline
        timeline.outside += state.calls.failed_late
        state.calls.failed_late.clear()
        timeline.release(now, state.step_start, state.driver, everything=everything)
        if everything or (timeline.outside and now - self._outside_written_at >= HOLD_S / 2):
            self._outside_written_at = now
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
            step.work = spelled_out(step.work)
            done = [work for work in step.work if 0 < work.end <= state.device.reached]
            return self.traces.interrupted_step(position, step.start, done, failure, notes)
        timeline.spell_out()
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
            Work("phase", "data", fetch.start, fetch.end, fetch.thread)
            for fetch in fetches
            if fetch.end > state.fetches_written_until
        ]
        if fetches:
            state.fetches_written_until = fetches[-1].end
        return self.traces.interrupted_step(state.position, start, done, failure, notes)
