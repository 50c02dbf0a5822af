"""Enters steps in the step table, the totals and the traces: in bulk if it can, and else one by one."""

from __future__ import annotations

from collections.abc import Sequence

from torch_otel.capture.guard import guarded
from torch_otel.capture.recorder import Recorder
from torch_otel.model import limits, names
from torch_otel.model.records import StepEnded
from torch_otel.model.sites import Entries
from torch_otel.process.flops import Flops
from torch_otel.process.host_counters import HostCounters
from torch_otel.process.metrics.budget import Budget
from torch_otel.process.repeats import Shape, Shapes
from torch_otel.process.spans.epochs import Epochs
from torch_otel.process.spans.sampling import Sampling
from torch_otel.process.spans.traces import Traces
from torch_otel.process.state import RankState
from torch_otel.process.steps import measuring
from torch_otel.process.steps.measuring import Batch, Figures, Formula
from torch_otel.process.steps.stack_samples import StackSamples
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.work import Collective, Position

_CALLS_REBUILT = 64
"""Of the steps that were summed, for the history that a stall lists."""


class Accounts:
    """Only our thread uses it."""

    def __init__(
        self, recorder: Recorder, state: RankState, traces: Traces, sampling: Sampling
    ) -> None:
        settings = recorder.settings
        self.stack_samples = StackSamples(recorder.clock, settings.stack_sample_rate)
        self.budget, self.flops = Budget(recorder.started_at), Flops(state, settings.peak_flops)
        self.host_counters = HostCounters(state)
        self.epochs = Epochs(traces, state.totals, recorder.clock)
        self.summed_outside = False
        """Whether calls outside steps were summed with them."""
        self._recorder, self._state, self._traces, self._sampling = (
            recorder,
            state,
            traces,
            sampling,
        )
        self._previous_end: float | None = None
        self._shapes = Shapes()
        self._summed: list[tuple[Entries, Shape, Figures]] = []

    # In bulk

    @guarded
    def sums(self, entries: Entries) -> bool:
        """Takes one step's entries, unless that step needs objects. `settle` must follow."""
        state, record, settings = self._state, entries[-1], self._recorder.settings
        if not self._is_ordinary(record) or self._previous_end is None:
            return False
        shape, times = self._shapes.of(entries, self._previous_end)
        if (
            shape is None
            or (shape.overlaps_on_device and settings.times_overlapped_calls(record.number))
            or (shape.has_work_outside and self._traces.is_interval_due)
            or not state.trail.skips(shape.trail, record.number)
        ):
            return False
        placed = state.device.place_all(times) if record.on_device else times
        items = {**record.inferred, **record.items}
        figures = shape.formula.figures(times, placed, state.device, items, shape.anchor(entries))
        if not self._sampling.passes_as_usual(figures.duration):
            return False
        if self._summed and not self._goes_with_the_last(record, figures):
            self.settle()
        shape.count_calls(entries, times, placed, state.calls)
        if state.collections or self.stack_samples.any_before(record.end):
            self._add_news(record, figures, shape.formula, times)
        self.flops.add_step(figures, record.trainer_flops)
        self._previous_end = record.end
        self.summed_outside |= shape.has_work_outside
        self._summed.append((entries, shape, figures))
        return True

    @guarded
    def settle(self) -> None:
        """Enters the steps that were summed, and brings the rank's state up to their end."""
        state, summed, self._summed = self._state, self._summed, []
        if not summed:
            return
        entries, shape, _ = summed[-1]
        last: StepEnded = entries[-1]
        batch = Batch(last.mode, [figures for *_, figures in summed])
        self._add_rows(batch, last, [each[-1].end for each, *_ in summed])
        self._add_totals(batch, last, None)
        self._close(last.end)
        state.position = Position(last.thread, last.number + 1, None, last.global_offset)
        for at in shape.fetches:
            state.trail.note_pass(entries[at].epoch, entries[at + 3][0], entries[at].at_end)
        self._rebuild_last_calls(summed)

    def _is_ordinary(self, record: StepEnded) -> bool:
        return not (
            record.extends
            or record.provisional
            or record.joined
            or record.failure
            or record.number <= limits.WARM_UP_STEPS
            or record.thread is not self._state.position.thread
            or self._sampling.is_scheduled(record.number)
        )

    def _goes_with_the_last(self, record: StepEnded, figures: Figures) -> bool:
        entries, _, before = self._summed[-1]
        last = entries[-1]
        return (
            record.number == last.number + 1
            and record.mode == last.mode
            and record.epoch is last.epoch
            and figures.on_device == before.on_device
            and figures.unmeasured == before.unmeasured
            and len(self._summed) < self._traces.rows.room
        )

    def _rebuild_last_calls(self, summed: list[tuple[Entries, Shape, Figures]]) -> None:
        calls: list[Collective] = []
        for entries, shape, _ in reversed(summed):
            issues = shape.issues[len(calls) - _CALLS_REBUILT :]
            calls[:0] = [
                Collective.of(entries[at], entries[at + 1], entries[at + 3]) for at in issues
            ]
            if len(calls) >= _CALLS_REBUILT:
                self._state.calls.recent.clear()  # or the history would have a hole
                break
        self._state.calls.recent += calls

    # One by one

    @guarded
    def add(self, step: ClosedStep) -> None:
        state, first = self._state, step.first
        previous_end, self._previous_end = self._previous_end, step.end
        self._add_pauses(step, previous_end)
        figures, formula = measuring.measure(step, previous_end, state.device)
        self._add_news(step, figures, formula, formula.times)
        batch, is_whole = Batch(first.mode, [figures]), not (first.joined or first.failure)
        if is_whole:
            if stages := step.attributes.get(names.LOCAL_STAGES):
                state.totals.stage = min(stages)
            self.flops.add_step(figures, step.trainer_flops)
        self._add_rows(batch, first, [step.end])
        if (lane := self._traces.step(step, figures)) is None:
            self._keep_what_outlives(step)
        if is_whole:
            self._add_totals(batch, first, lane)
        self._close(step.end)

    def count_late_items(self) -> None:
        """Their step is written, with the inferred items, and a counter can't take those back."""
        while self._state.late_items:
            late = self._state.late_items.pop()
            assert late.ended is not None
            inferred = late.ended.inferred
            items = {u: max(n - inferred.get(u, 0), 0) for u, n in (late.items or {}).items()}
            self._state.totals.add_items(late.ended.mode, items)
            self._traces.rows.add_items(late.ended.mode, items)

    def _add_pauses(self, step: ClosedStep, previous_end: float | None) -> None:
        """One may reach into the next step, since its ends are known only roughly."""
        state = self._state
        for pause in [each for each in state.pauses.copy() if each.start < step.end]:
            step.ledger.activities["paused"].append(pause[:2])
            if pause.end <= step.end:
                state.pauses.remove(pause)
                if pause.is_idle and previous_end and step.number not in state.segments:
                    state.segments.append(step.number)

    def _keep_what_outlives(self, untraced: ClosedStep) -> None:
        for call in (*self._state.calls.unfinished.values(), *untraced.work):
            if type(call) is Collective:  # on a device, one that has been launched may yet fail
                call.outlived_untraced_step |= untraced.start <= call.start <= untraced.end
        operations = [w for w in untraced.work if w.kind == "operation" and not w.written]
        self._state.timeline.outside += [work for work in operations if not work.end]
        if finished := [work for work in operations if work.end]:
            self._traces.rare_work(finished)

    # Either way

    def _add_news(
        self,
        step: ClosedStep | StepEnded,
        figures: Figures,
        formula: Formula,
        times: Sequence[float],
    ) -> None:
        """Collections of garbage and samples of the stack, which fall anywhere in a step."""
        waiting, device, collections = self._state.collections, self._state.device, []
        while waiting and waiting[0][0] < step.end:
            collections.append(waiting.popleft())
        formula.add_collections(figures, collections, times, device)
        samples = self.stack_samples.during(step, device)
        doing = [formula.activity_at(sample.time, times) for sample in samples]
        self.stack_samples.count(samples, doing, is_first=not step.number)

    def _add_rows(self, batch: Batch, last: StepEnded, ends: list[float]) -> None:
        rows = self._traces.rows
        self.budget.add(batch)
        host = self.host_counters.until(ends)
        rows.add(last.number + 1 - len(ends), batch, host, shadowed=last.joined)

    def _add_totals(self, batch: Batch, last: StepEnded, lane: tuple[int, int] | None) -> None:
        totals, layout = self._state.totals, self._state.calls.layout
        totals.counts_for_job = layout.counts_for_job(self._recorder.identity.rank, totals.stage)
        totals.add_steps(batch, lane)
        if last.epoch:
            self.epochs.add(last.epoch, batch, lane)

    def _close(self, end: float) -> None:
        self._state.device.forget_before(end)
        if self._traces.rows.room <= 0:
            self._traces.progress(at_once=True)
