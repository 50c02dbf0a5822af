"""Where one thread's steps begin and end.

Explicit bounds outrank a framework's, which outrank detection. A detected step ends with its
optimizer, or in a loop that has none, with its backward pass.
"""

from __future__ import annotations

import enum
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import field
from msgspec.structs import replace
from opentelemetry import context, trace

from torch_otel.capture.current_span import DetectedStep
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.batches import Batches, Fetch, LoaderPass, Prefetched, Size, surplus
from torch_otel.capture.steps.embedded import Embedded, Shape
from torch_otel.capture.steps.evaluation import Evaluation
from torch_otel.capture.steps.generation import Generation
from torch_otel.capture.steps.numbering import Candidate, Counts, Iteration, Numbering
from torch_otel.capture.steps.phases import Phases
from torch_otel.capture.system import loop_site, memory
from torch_otel.capture.tape import Sites
from torch_otel.model import limits, names
from torch_otel.model.records import (
    Alive,
    Amendment,
    Attributes,
    Epoch,
    EpochEnded,
    Failure,
    LoaderWorkers,
    Observed,
    RunNotes,
    Sign,
    StepEnded,
    Thread,
)
from torch_otel.model.sites import STEP, Began, FetchSite, Kind, PositionSite

_MOST_LOADERS = 64
_MOST_BATCHES = 65_536
_MOST_PASSES_OVER_A_BATCH = 64
_ALIVE_EVERY_S = 0.5
_INTERLUDE_EVERY_S = 0.01
_NOTHING = Size()
_OWN_PHASES = (*names.PHASES, names.GRAPH_PHASE)
_BACKWARD_PASSES = ("backward", names.GRAPH_PHASE)


class State(enum.Enum):
    """Where a thread stands in its loop.

    | From | On | To |
    |---|---|---|
    | BETWEEN, UPDATING | a phase begins | DETECTED |
    | any | a framework or the user declares a step | DECLARED |
    | DETECTED | the optimizer returns | BETWEEN |
    | DETECTED | backward returns, and there is no optimizer | UPDATING, or BETWEEN with no loader |
    | UPDATING | the next fetch, a checkpoint or evaluation | BETWEEN |
    | DECLARED | the step ends or is cancelled | BETWEEN |
    """

    BETWEEN = enum.auto()
    DETECTED = enum.auto()
    DECLARED = enum.auto()
    UPDATING = enum.auto()
    """A loop with no optimizer is updating its weights by hand. The step reaches to the next fetch."""


_BETWEEN, _DETECTED, DECLARED, _UPDATING = State  # looking up an enum's member is slow


class OpenStep(Iteration):
    """What is known of the step under way."""

    start: float | None = None
    mode: str = "train"
    key: object = field(default_factory=object)
    used: dict[LoaderPass, list[Size]] = field(default_factory=dict)
    """By loader, the batches that it has trained on."""
    read: set[LoaderPass] = field(default_factory=set)
    items: dict[str, float] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)
    trainer_flops: float = 0.0
    saw_forward: bool = False
    handed_over_in: int | None = None
    """How many backward passes it had when another thread last gave it a batch."""
    token: Any = None
    active: DetectedStep | None = None
    embedded: Embedded | None = None
    received_at: float | None = None
    """When it first received from another rank, if that came before anything else."""


class _ScheduleRun(NamedTuple):
    """One run of a pipeline's schedule over all its microbatches."""

    start: float
    in_step: bool
    """If not, it is evaluation, or lies outside the steps that the user declares."""
    trains: bool


class StepMachine:
    """Turns what one thread does into steps and phases on the tape.

    Each of the job's threads has its own, which no other thread reads. The one exception is
    autograd's device thread, which calls it while its owner is blocked in `backward()`.
    """

    def __init__(
        self, thread: Thread, recorder: Recorder, numbering: Numbering, prefetched: Prefetched
    ) -> None:
        self.thread = thread
        self.state = _BETWEEN
        self.open = OpenStep()
        self.sites = Sites(thread)
        self.phases = Phases(recorder.tape, self.sites, recorder.clock.now())
        self.optimizer_depth = 0
        self.fetching = False
        """Inside a loader. Another loader or a checkpoint in there is part of the same wait."""
        self._recorder, self._numbering, self._device = recorder, numbering, recorder.device
        self._now, self._write = recorder.clock.now, recorder.tape.write
        self._candidate = Candidate(thread)
        self._batches = Batches(prefetched)
        self._evaluation, self._generation = Evaluation(), Generation()
        self._trains = False
        self._floor = self.phases.free_since
        """No step yet to begin starts before this."""
        self._interlude_marked_at = float("-inf")
        self._model_began_at = self._alive_at = 0.0
        self._passes_over_batch = 0
        self._schedule: _ScheduleRun | None = None
        self._marks_missed = recorder.device.missed

    @property
    def drives(self) -> bool:
        """Whether this thread's steps are the job's. Until one trains, any thread may turn out to."""
        return self._numbering.thread is self.thread or self._numbering.thread is None

    @property
    def is_second_trainer(self) -> bool:
        return self._trains and not self.drives

    @property
    def is_between_phases(self) -> bool:
        """Whether it is the training thread, and doing nothing that we know of."""
        busy = self.phases.current or self.fetching or self._schedule
        return self._trains and self.drives and not busy

    @property
    def awaits_batch(self) -> bool:
        """Once it has one, what else it waits for is something else, such as rewards."""
        step = self.open
        has_one = step.fetched or step.saw_forward or step.handed_over_in == step.passes
        return self.is_between_phases and not has_one

    def mark(self) -> float:
        """The time now. Only the driving thread's times are marked on the device."""
        if self._device.index is not None and self.drives and self._recorder.awake:
            return self._device.mark()
        return self._now()

    # What the loop does

    def fetched(self, fetch: Fetch, size: Size | None, *, under_no_grad: bool = False) -> None:
        """A loader returned. `size` is None at its end."""
        if self.state is _UPDATING:
            self._stretch_last_step(fetch.start)
        loader, step, declared = fetch.loader, self.open, self.state is DECLARED
        self._batches.arrived(
            fetch, size, under_no_grad=under_no_grad and not declared, trains=self._trains
        )
        if loader.exhausted:
            self._end_epoch_if_spent(loader)
        if size is not None:
            loader.fetched += 1
            if len(step.read) >= _MOST_LOADERS:  # a thread that only ever evaluates or prefetches
                step.read.clear()
            step.read.add(loader)
            step.fetched = True
            step.opens_pass |= fetch.first
        if declared:
            self._claim_waits(list(self._batches.fetches))
        if self._recorder.awake and self.drives:
            numbering = self._numbering
            for_training = not (declared or numbering.explicit) and (
                loader.epoch is not None
                or (loader is self._batches.source() and numbering.expects_optimizer(self.thread))
            )
            epoch = loader.epoch.number if loader.epoch else None
            site = self.sites[FetchSite, for_training, epoch, loader.exhausted]
            self._write(site, fetch.end, fetch.start, (loader.given, step.received_at))
            if numbering.is_scheduled and for_training and size is not None:
                self._make_active()  # a plain model's forward pass has no hook of ours

    def embeds(self, table: Shape, ids: Shape, *, is_first_work: bool) -> None:
        """With gradients. `is_first_work` says that nothing has needed one since the last backward pass."""
        step = self.open
        if step.embedded:
            step.embedded.add(table, ids)
        else:
            step.embedded = Embedded(table, ids)
        if self.phases.current or self._schedule or not self.drives:
            return
        if self._generation.since is not None:
            self._generation.until = self.mark()
        # With no loader, a plain model's forward pass would take in the making of its batch.
        if is_first_work and not (step.fetched or self._batches.current or step.saw_forward):
            self._model_began_at = self.mark()

    def embeds_without_gradients(self, length: int) -> None:
        if self.phases.current or self.fetching or not self.drives:
            return
        generation, now = self._generation, self._now()
        if generation.since is None:
            generation.since = now = self.mark()
        generation.embedded(length, now)
        if now - self._alive_at > _ALIVE_EVERY_S and self._recorder.awake:
            self._alive_at = now
            self._recorder.add(Alive(now, self.thread))

    def receives(self) -> None:
        """A pipeline's stage may receive its input before it fetches its labels."""
        step = self.open
        if self.state is _BETWEEN and step.received_at is None and not step.fetched:
            step.received_at = self.mark()

    def enter(
        self, name: str, microbatch: Mapping[str, Any] | None = None, *, after_loss: bool = False
    ) -> Began | None:
        """Begin a phase. Inside another, only an optimizer's closure has phases of its own.

        While a schedule runs, the only passes are those with a `microbatch`'s attributes.
        `after_loss` says that the time since the forward pass went to computing the loss.
        """
        if self._numbering.explicit and self.state is not DECLARED:
            return None
        if self._schedule and name != "optimizer" and not (microbatch and self._schedule.in_step):
            return None
        phases, step = self.phases, self.open
        if phase := phases.current:
            if phases.name == "forward" and name in ("backward", "optimizer"):
                self.leave(phase)  # it raised unseen, or the whole step runs inside the wrapper
            if phases.name not in (None, "optimizer"):
                return None
            phases.discard()
        now = self._begin_work(name)
        if self._schedule:
            return phases.begin(name, now, microbatch)
        if name in _BACKWARD_PASSES:
            step.passes += 1
            self._take_batch()
            if name == "backward" and not step.saw_forward:
                phases.free_since = max(phases.free_since, self._model_began_at)
                phases.infer("forward", now)  # a plain model has no hook of ours
            elif after_loss:
                phases.add("loss", "loss", phases.free_since, now)
        if name in _OWN_PHASES:
            step.saw_forward = name == "forward"
        return phases.begin(name, now)

    def leave(self, phase: Began, error: BaseException | None = None) -> None:
        if phase is not self.phases.current:
            return
        name = phase.site.name
        now = self._now() if self._device.index is None else self._mark_bound(name)
        self._candidate.idle_since = now
        self.phases.end(phase, now, error)
        if self.optimizer_depth:
            self.enter("optimizer")  # its closure has returned
        elif name in _BACKWARD_PASSES and error is None and not self._schedule:
            self._end_pass(now)

    def begin_schedule(self, attributes: Mapping[str, Any], *, trains: bool) -> None:
        """A pipeline's schedule is one backward pass over one batch, however it divides that."""
        in_step = self.state is DECLARED or (trains and not self._numbering.explicit)
        now = self._begin_work("forward") if in_step else self.mark()
        if in_step:
            self.open.attributes.update(attributes)
        if in_step and trains:
            self.open.passes += 1
            self._passes_over_batch = 0  # or ranks with a loader would count fewer steps
            self._take_batch()
        self._schedule = _ScheduleRun(now, in_step, trains)

    def end_schedule(self, error: BaseException | None = None) -> None:
        run, self._schedule = self._schedule, None
        if run is None:
            return
        if run.in_step:
            now = self.phases.free_since = self._candidate.idle_since = self._mark_bound()
            if run.trains and error is None and self.phases.current is None:
                self._end_pass(now)
        elif not run.trains and self._recorder.awake:
            self.phases.add("evaluation", "evaluation", run.start, now := self.mark())
            self._batches.evaluation_ended()
            self.interlude(now)

    def enter_optimizer(self, depth: int) -> None:
        """`depth` counts the optimizer calls now on the stack, this one included."""
        if not self._recorder.awake:
            self._recorder.wake()
        if depth == 1:
            self.optimizer_depth = 0
            if self.phases.name == "optimizer":  # it raised, and never called its post-hook
                self.phases.discard()
            self.enter("optimizer")
        self.optimizer_depth = depth

    def leave_optimizer(self, depth: int, optimizer: Hashable) -> None:
        self.optimizer_depth = depth - 1
        if depth > 1 or (self._numbering.explicit and self.state is not DECLARED):
            return
        self._numbering.optimizer_stepped(optimizer, self.thread)
        self.open.optimizers.add(optimizer)
        if self.phases.current and self.phases.name == "optimizer":
            self.leave(self.phases.current)
        elif self.phases.current is None:  # compiled, so we didn't see it begin
            self.phases.infer("optimizer", self._begin_work("optimizer"))
        if self.phases.current is None and self.state is _DETECTED:
            self._end_with_optimizer(self.phases.free_since)

    def interlude(self, end: float | None = None) -> None:
        """Set-up, a checkpoint or evaluation ended: a step yet to begin starts after it."""
        if end is None:
            end = self._now()
            # `train()` reports the end of evaluation once for each of a model's modules.
            if end - self._interlude_marked_at > _INTERLUDE_EVERY_S and self._recorder.awake:
                end = self._interlude_marked_at = self.mark()
                self._recorder.add(Alive(end, self.thread))
        if self.open.start is None:
            self.state, self._passes_over_batch = _BETWEEN, 0
            self.open.received_at = self.open.embedded = None
            _detach(self.open)
            self._floor = self.phases.free_since = end

    def evaluation_began(self) -> None:
        signs = self._evaluation
        if signs.since is None and self.is_between_phases and self.state is not DECLARED:
            signs.since = self.mark()
            self._recorder.add(Sign("evaluation"))

    def evaluation_ended(self) -> None:
        if self._schedule:  # it is inferring shapes, or will say so itself
            return
        if self._evaluation.since is not None:
            self._evaluation.until = self._now()
        self._batches.evaluation_ended()
        if not self._batches.waits(self._floor):
            self.interlude()

    def shadow(self) -> None:
        """Count an iteration that the other ranks ran without us, so that numbers stay equal."""
        if self.state is not DECLARED and self._numbering.last and self.drives:
            self._close(self._mark_bound(), joined=True)

    # What a framework or the user declares

    def declare(self, *, explicit: bool = False, mode: str = "train") -> OpenStep | None:
        """Open a step, unless one that ranks as high is open."""
        numbering, declared = self._numbering, self.state is DECLARED
        if (declared and self._candidate.declares) or (
            not explicit and (declared or numbering.explicit)
        ):
            return None
        self._candidate.declares |= explicit
        numbering.explicit |= explicit
        now, waits = self._start_training(), self._batches.waits(self._floor)
        self._account_for_evaluation(waits, now)
        # Taken over from a framework, a step keeps the start it has.
        start = self.open.start if declared else waits[0].start if waits else now
        _detach(self.open)
        self.open = OpenStep(start=start, items=self.open.items, mode=mode)
        self._claim_waits(waits)
        self.phases.free_since = now
        self.state, self._candidate.in_declared_step = DECLARED, True
        self.publish_position()
        if self.drives and (lane := self._recorder.would_trace(numbering.number)):
            self.open.token = context.attach(
                trace.set_span_in_context(trace.NonRecordingSpan(lane))
            )
        return self.open

    def end_declared(self, step: OpenStep, error: BaseException | None = None) -> None:
        if step is self.open:
            self.optimizer_depth = 0
            if phase := self.phases.current:
                self.leave(phase, error)
            _detach(step)
            now = self._mark_bound()
            with self._numbering.choosing:
                if self._claim():
                    self._close(now, error=error)
                else:
                    self._reset(now)

    def cancel_declared(self, step: OpenStep) -> None:
        """It was no step after all: the data had run out."""
        if step is self.open:
            self.phases.discard()
            _detach(step)
            self._reset(self.mark())
            self.publish_position()

    def add_items(self, items: dict[str, float]) -> None:
        """Called after the optimizer and before more work, they are the last step's."""
        step, last = self.open, self._numbering.last
        if not (self._trains or self.drives):  # a thread that helps the training thread
            self._recorder.add(Amendment(None, items))
        # With no loader in sight, where the last step got its items shows the loop's habit.
        elif (
            last
            and self.drives
            and step.start is None
            and not step.fetched
            and items.keys().isdisjoint(last.items or ())
        ):
            self._recorder.add(Amendment(last.key, items, ended=last))
        else:
            for unit, count in items.items():
                step.items[unit] = step.items.get(unit, 0) + count

    def publish_position(self) -> None:
        if self.drives:
            numbering = self._numbering
            site = self.sites[PositionSite, numbering.thread, numbering.global_offset]
            self._write(site, self.open.start or 0.0, 0.0, numbering.number)

    # Transitions

    def _start_training(self, phase: str = "") -> float:
        self._trains, self._candidate.idle_since = True, math.inf
        if not self._recorder.awake:
            self._recorder.wake()
        if self._numbering.thread is not self.thread:
            self._numbering.claim(self._candidate)
        if self._device.index is None and self.open.start is not None:
            return self._now()  # once in a step is often enough to look for a device
        return self._mark_bound(phase)

    def _mark_bound(self, phase: str = "") -> float:
        # An optimizer may have a stream of its own, which the next forward pass won't be on.
        adopt = phase != "optimizer" or not self.open.passes
        return self._device.mark_bound(adopt=adopt) if self.drives else self._now()

    def _begin_work(self, name: str) -> float:
        now, step, batches = self._start_training(name), self.open, self._batches
        has_signs = self._evaluation.since is not None or self._generation.since is not None
        if step.start is not None and not (batches.fetches or has_signs):
            self._evaluation.trained_at = now  # the usual case after a step's first phase
            return now
        waits = batches.waits(self._floor)
        if self._numbering.last is None and len(waits) > limits.PREFETCHED_BATCHES:
            waits = waits[-1:]  # the rest were skipped, as on resuming
        if step.start is None:
            step.start = waits[0].start if waits else self._start_with_no_loader(name, now)
            step.start = min(step.start, step.received_at or now)
            self.state = _DETECTED
            self.publish_position()
            if self._numbering.is_scheduled:
                self._make_active()
        elif self.state is _DETECTED and batches.fetches:
            self._set_evaluation_aside(waits)
        if has_signs or len(batches.fetches) > len(waits):
            self._account_for_evaluation(waits, now, is_inferred=name == "backward")
        self._evaluation.trained_at = now
        self._claim_waits(waits)
        return now

    def _make_active(self) -> None:
        number, recorder = self._numbering.number, self._recorder
        if (
            self.thread.is_main
            and self.drives
            and threading.get_ident() == self.thread.id  # and not autograd's, standing in
            and not trace.get_current_span().get_span_context().is_valid
            and (lane := recorder.would_trace(number))
        ):
            self.open.active = recorder.active_step = DetectedStep(lane)

    def _start_with_no_loader(self, name: str, now: float) -> float:
        since = max([self._floor, *(fetch.end for fetch in self._batches.fetches)])
        if self._numbering.last is None and name not in ("backward", "optimizer"):
            since = now  # all before the first forward pass is set-up
        self.phases.free_since = max(since, self.phases.free_since)
        return since

    def _set_evaluation_aside(self, waits: list[Fetch]) -> None:
        """Accumulation may run on from one epoch to the next, with evaluation in between."""
        since = self.phases.free_since
        read = [fetch for fetch in self._batches.for_evaluation() if fetch.start >= since]
        if read and not any(wait.loader.exhausted for wait in waits):
            self.phases.add(
                "evaluation", "evaluation", since, waits[0].start if waits else read[-1].end
            )

    def _account_for_evaluation(
        self, waits: list[Fetch], now: float, *, is_inferred: bool = False
    ) -> None:
        """Or for rollouts. `is_inferred` says that a forward pass which we didn't see lies before `now`."""
        read = self._batches.for_evaluation() if len(self._batches.fetches) > len(waits) else []
        if read:
            training = {self._batches.source(), *(wait.loader for wait in waits)}
            read = [fetch for fetch in read if fetch.loader not in training]
        span = self._evaluation.take(read, waits, self._numbering.number, now)
        if (generated := self._generation.take(self._numbering.number)) and not read:
            is_rollout, start = generated
            ends = [self._generation.until if is_inferred else now, *(w.start for w in waits)]
            end = min(each for each in ends if each >= start)
            kind: Kind = "rollout" if is_rollout else "evaluation"
            self.phases.add(kind, kind, start, end)
        elif span:
            self.phases.add("evaluation", "evaluation", *span)

    def _take_batch(self) -> None:
        if batch := self._batches.take():
            taken = self.open.used.setdefault(batch[0], [])
            if len(taken) < _MOST_BATCHES:
                taken.append(batch[1])

    def _claim_waits(self, waits: list[Fetch]) -> None:
        self.phases.add_waits(waits)
        self._batches.fetches.clear()

    def _claim(self) -> bool:
        self._candidate.communicates |= self.open.communicated
        numbering = self._numbering
        return numbering.thread is self.thread or numbering.claim(
            self._candidate, self.open.optimizers
        )

    def _end_pass(self, now: float) -> None:
        if self.state is not _DETECTED:
            return
        if self.open.optimizers:  # they ran inside backward
            self._end_with_optimizer(now)
        elif not self._numbering.expects_optimizer(self.thread, self.open.passes):
            with self._numbering.choosing:
                self._end_without_optimizer(now)

    def _end_with_optimizer(self, now: float) -> None:
        with self._numbering.choosing:
            counts = self._numbering.count(self.open) if self._claim() else Counts.NOTHING
            if counts is Counts.NOTHING:
                self._reset(now)
                self.publish_position()
            else:
                self._close(now, extends=counts is Counts.MORE_OF_THE_LAST)

    def _end_without_optimizer(self, now: float) -> None:
        """Each batch is a step, however many backward passes it gets. With no loader, each pass."""
        has_batch, earlier = bool(self.open.used), self._passes_over_batch
        extends = not has_batch and 0 < earlier < _MOST_PASSES_OVER_A_BATCH
        if not self._claim() or (extends and self._numbering.last is None):
            self._reset(now)
        elif self._numbering.only_this_rank_does(self.open) and not extends:
            self._reset(now)
            self.publish_position()
        else:
            self._close(now, extends=extends)
            if has_batch or extends:
                self.state, self._passes_over_batch = _UPDATING, earlier * extends + 1

    def _stretch_last_step(self, end: float) -> None:
        self.state, self._passes_over_batch = _BETWEEN, 0
        if (last := self._numbering.last) and last.thread is self.thread:
            more = replace(last, start=last.end, end=end, extends=True)
            more = replace(more, inferred_samples=0, inferred_tokens=0, trainer_flops=0.0)
            self._numbering.last = more
            self._write(STEP, end, last.end, replace(more, items=None, attributes=None))
            self._floor = self.phases.free_since = end

    def _close(
        self,
        now: float,
        *,
        extends: bool = False,
        joined: bool = False,
        error: BaseException | None = None,
    ) -> None:
        step, numbering, device = self.open, self._numbering, self._device
        number, size, epoch = numbering.number - extends, _NOTHING, None
        if extends and not step.fetched:  # a second pass over the batch that was counted
            for loader, taken in step.used.items():
                loader.batches.extendleft(reversed(taken))
        elif not joined:
            size, epoch = self._count_samples()
            if step.embedded and not size.tokens:
                size = Size(size.samples or step.embedded.size.samples, step.embedded.size.tokens)
        if error is not None:
            step.attributes.update(self._recorder.explain(error))
        elif self._recorder.settings.schedules(number):
            step.attributes.update(memory.attributes(device.read_memory()))
        elif device.index is not None:
            device.read_memory(if_stale=True)
        start = self._floor if step.start is None else step.start
        if numbering.last and numbering.last.thread is not self.thread:
            start = min(max(start, numbering.last.end), now)
        record = StepEnded(
            number,
            start,
            now,
            self.thread,
            step.key,
            extends,
            numbering.is_provisional(self._candidate),
            step.mode,
            joined,
            not (self._batches.current or numbering.explicit),
            device.last_mark >= now and device.missed == self._marks_missed,
            numbering.global_offset,
            epoch,
            size.samples,
            step.items,
            step.attributes,
            Failure.of(error) if error is not None else None,
            size.tokens,
            step.trainer_flops,
        )
        numbering.counted(record, step)
        if not extends:
            self._recorder.step_counted(number)
        self._recorder.loop_site = (
            loop_site.here(own_frames=3) if threading.get_ident() == self.thread.id else ()
        )
        self._write(STEP, now, start, record)
        if number == 0:
            self._recorder.on_run_known()
        self._reset(now)
        if device.index is not None:
            device.read()
            self._recorder.after_step_on_device(number + 1)
        for callback in self._recorder.after_step:
            callback(number + 1)

    def _count_samples(self) -> tuple[Size, Epoch | None]:
        step, declared_epoch = self.open, self._numbering.epoch
        if not step.passes:
            self._take_batch()
        samples, tokens, epoch = 0, 0, declared_epoch
        for loader, taken in step.used.items():
            extra: Sequence[Size] = ()
            if loader.fetched > len(taken):
                extra = surplus(loader, by_another_thread=loader not in step.read)
            for size in (*taken, *extra):
                samples, tokens = samples + size.samples, tokens + size.tokens
            if loader.epoch is None and loader.options:
                self._recorder.add(RunNotes(dict(loader.options)))
            if loader.epoch is None and loader.workers:
                self._recorder.add(LoaderWorkers(loader.workers, trains=True))
            if self._numbering.last is None and (skipped := loader.given - len(taken)) > 0:
                entry = {"batches": skipped, "seconds": loader.fetched_at - loader.start}
                self._recorder.add(Observed("skipped", [entry]))
            loader.epoch = loader.epoch or declared_epoch or self._new_epoch(loader)
            epoch = declared_epoch or loader.epoch
        return Size(samples, tokens), epoch

    def _new_epoch(self, loader: LoaderPass) -> Epoch:
        return Epoch(next(self._numbering.epoch_numbers), loader.start)

    def _end_epoch_if_spent(self, loader: LoaderPass) -> None:
        if not loader.batches and not loader.in_use:
            last = self._numbering.last
            if loader.epoch and loader.epoch is not self._numbering.epoch and last:
                self._recorder.add(EpochEnded(loader.epoch, last.end))

    def _reset(self, now: float) -> None:
        step = self.open
        if step.active:
            step.active.close()
        for loader in (*step.read, self._batches.current):
            if loader is not None:
                loader.fetched = 0
        for loader in step.used:
            loader.in_use = False
            if loader.exhausted:
                self._end_epoch_if_spent(loader)
        self.open, self.state, self._passes_over_batch = OpenStep(), _BETWEEN, 0
        self._floor = self.phases.free_since = now
        self._candidate.in_declared_step, self._candidate.idle_since = False, now
        self._marks_missed = self._device.missed if self.drives else -1


def _detach(step: OpenStep) -> None:
    if step.active:
        step.active.close()
    if step.token is not None:
        context.detach(step.token)
        step.token = None
