"""Where steps begin and end. This runs on the training thread.

Explicit bounds outrank a framework's, which outrank detection from the optimizer.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace

from torch_otel.capture import memory
from torch_otel.capture.device import Mark
from torch_otel.capture.feeds import Feed, Feeds, Fetch
from torch_otel.capture.phases import Phases
from torch_otel.model.records import Attributes, Epoch, Failure, LateItems, Pause, Phase, Step

if TYPE_CHECKING:
    from torch_otel.capture.recorder import Recorder

_MOST_FEEDS = 64


@dataclass(eq=False, slots=True)
class OpenStep:
    """What is known of the step under way."""

    start: float | None = None
    start_mark: Mark | None = None
    passes: int = 0
    batches: list[tuple[Feed, int]] = field(default_factory=list)
    """The feed and samples of each that it has trained on."""
    fed: set[Feed] = field(default_factory=set)
    items: dict[str, float] = field(default_factory=dict)
    attributes: Attributes = field(default_factory=dict)
    optimizers: set[Hashable] = field(default_factory=set)
    saw_forward: bool = False
    mode: str = "train"
    token: Any = None


class Steps:
    def __init__(self, recorder: Recorder) -> None:
        self.number = 0
        """Of the step under way, or the next."""
        self.open = OpenStep()
        self.declared = False
        """Whether an explicit or framework step is open."""
        self.explicit = False
        self.has_optimizer = False
        self.optimizer_depth = 0
        self.phases = Phases(recorder.device, recorder.add)
        self.feeds = Feeds(recorder.device)
        self.epoch: Epoch | None = None
        """A framework's epoch, which outranks the loader's."""
        self.global_offset: int | None = None
        self.last: Step | None = None
        self.active_at = 0.0
        """The last sign of life that left no record."""
        self._recorder = recorder
        self._clock = recorder.device
        self._epochs = itertools.count()
        self._stepped: set[Hashable] = set()
        self._floor = self.phases.free_since
        """No step yet to begin starts before this."""

    # What the loop does

    def fetched(self, fetch: Fetch, samples: int | None, *, under_no_grad: bool = False) -> None:
        """A loader returned, on any thread. `samples` is None at its end."""
        own = threading.get_ident() == self._recorder.training_thread
        feed = fetch.feed
        self.active_at = fetch.end
        if not fetch.opening:
            self.feeds.arrived(feed, samples, under_no_grad=under_no_grad and own)
            self._end_epoch_if_spent(feed)
        if not own:
            self._clock.release(*fetch.marks)
            return
        if samples is not None:
            feed.fetched += 1
            if len(self.open.fed) >= _MOST_FEEDS:  # a process that only ever evaluates
                self.open.fed.clear()
            self.open.fed.add(feed)
        self.feeds.waited(fetch)
        if self.declared:
            self._claim_waits(list(self.feeds.fetches))

    def enter(self, name: str) -> Phase | None:
        """Begin a phase. Inside another, only an optimizer's closure has phases of its own."""
        if self.explicit and not self.declared:
            return None
        phases = self.phases
        if phase := phases.current:
            if phase.name == "forward" and name != "forward":
                self.leave(phase)  # it raised unseen, or the whole step runs inside the wrapper
            if phases.current and phases.current.name != "optimizer":
                return None
            phases.discard()
        self._recorder.wake()
        now, mark = perf_counter(), self._clock.mark()
        self._begin_work(name, now)
        if name == "backward":
            self.open.passes += 1
            self._take_batch()
            if not self.open.saw_forward:
                phases.infer("forward", now, mark)  # a plain model has no hook of ours
        self.open.saw_forward = name == "forward"
        return phases.begin(name, now, mark)

    def leave(self, phase: Phase, error: BaseException | None = None) -> None:
        if phase is not self.phases.current:
            return
        self.phases.end(phase, error)
        if self.optimizer_depth:
            self.enter("optimizer")  # its closure has returned
        elif phase.name == "backward" and self.open.optimizers and error is None:
            self._end_detected()  # the optimizers ran inside backward

    def enter_optimizer(self, depth: int) -> None:
        """`depth` counts the optimizer calls now on the stack, this one included."""
        self.has_optimizer = True
        self._recorder.wake()
        if depth == 1:
            self.optimizer_depth = 0
            if self.phases.in_progress("optimizer"):  # it raised, and never called its post-hook
                self.phases.discard()
            self.enter("optimizer")
        self.optimizer_depth = depth

    def leave_optimizer(self, depth: int, optimizer: Hashable) -> None:
        self.optimizer_depth, self.has_optimizer = depth - 1, True
        if depth > 1 or (self.explicit and not self.declared):
            return
        self.open.optimizers.add(optimizer)
        if phase := self.phases.in_progress("optimizer"):
            self.leave(phase)
        elif self.phases.current is None:  # compiled, so we didn't see it begin
            now, mark = perf_counter(), self._clock.mark()
            self._begin_work("optimizer", now)
            self.phases.infer("optimizer", now, mark)
            self.phases.free(now, mark)
        if self.phases.current is None:
            self._end_detected()

    def new_optimizer(self) -> None:
        self.has_optimizer = True
        self._stepped = set()
        self.interlude(perf_counter())

    def interlude(self, end: float) -> None:
        """Set-up, a checkpoint or evaluation ended: a step yet to begin starts after it."""
        self.active_at = end
        if self.open.start is None and threading.get_ident() == self._recorder.training_thread:
            self._floor = end
            self.phases.free(end)

    def evaluation_ended(self) -> None:
        self.feeds.evaluation_ended()
        if not self.feeds.waits(self._floor):
            self.interlude(perf_counter())

    def shadow(self) -> None:
        """Count an iteration that the other ranks ran without us, so that numbers stay equal."""
        if not self.declared:
            self._close(joined=True)

    # What a framework or the user declares

    def declare(self, *, explicit: bool = False, mode: str = "train") -> OpenStep | None:
        """Open a step, unless one that ranks as high is open."""
        if (self.declared and self.explicit) or (not explicit and (self.declared or self.explicit)):
            return None
        self._recorder.wake()
        self._recorder.training_thread = threading.get_ident()
        now, waits = perf_counter(), self.feeds.waits(self._floor)
        # Taken over from a framework, a step keeps the start it has.
        start = self.open.start if self.declared else waits[0].start if waits else now
        self._detach(self.open)
        self._clock.release(self.open.start_mark)
        self.open = OpenStep(start, self._clock.mark(), items=self.open.items, mode=mode)
        self._claim_waits(waits)
        self.phases.free(now, self._clock.share(self.open.start_mark))
        self.declared, self.explicit = True, self.explicit or explicit
        if lane := self._recorder.would_trace(self.number):
            self.open.token = context.attach(
                trace.set_span_in_context(trace.NonRecordingSpan(lane))
            )
        return self.open

    def end_declared(self, step: OpenStep, error: BaseException | None = None) -> None:
        if step is self.open:
            self.optimizer_depth = 0
            if phase := self.phases.current:
                self.leave(phase, error)
            self._detach(step)
            self._close(error=error)

    def cancel_declared(self, step: OpenStep) -> None:
        """It was no step after all: the data had run out."""
        if step is self.open:
            self.phases.discard()
            self._detach(step)
            self._reset(perf_counter(), None)

    def set_global(self, number: int) -> None:
        self.global_offset = number - self.number

    def add_items(self, items: dict[str, float]) -> None:
        """Called after the optimizer and before more work, they are the last step's."""
        begun = self.declared or self.open.start is not None or self.open.fed
        totals = self.open.items
        # With no loader in sight, where the last step got its items shows the loop's habit.
        if not begun and self.last and self.last.items.keys().isdisjoint(items):
            late = LateItems(self.last, perf_counter(), items)
            self._recorder.add(late)
            return
        for unit, count in items.items():
            totals[unit] = totals.get(unit, 0) + count

    def begin_epoch(self, mode: str, number: int | None = None) -> Epoch:
        number = next(self._epochs) if number is None else number
        self.epoch = Epoch(number, perf_counter(), mode)
        return self.epoch

    # For other threads to read

    def pending_start(self) -> float | None:
        """When the step under way began, if anything shows that one has."""
        if (start := self.open.start) is not None:
            return start if self.declared or self.has_optimizer else None
        waits = [] if self.explicit else self.feeds.waits(self._floor)
        return waits[0].start if waits and waits[0].feed.epoch else None

    def pending_waits(self) -> list[Fetch]:
        return self.feeds.waits(self._floor)

    # Bookkeeping

    def _begin_work(self, name: str, now: float) -> None:
        self._recorder.training_thread = threading.get_ident()
        step, waits = self.open, self.feeds.waits(self._floor)
        if step.start is not None and not self.declared and self.feeds.fetches:
            self._set_evaluation_aside(waits)
        elif step.start is None:
            if waits:
                step.start, step.start_mark = waits[0].start, self._clock.share(waits[0].marks[0])
            else:
                since = max([self._floor, *(f.end for f in self.feeds.fetches)])
                if self.last is None and name == "forward":
                    since = now  # all before the first forward pass is set-up
                if since > self.phases.free_since:
                    self.phases.free(since)
                step.start, step.start_mark = since, self._clock.share(self.phases.free_mark)
        self._claim_waits(waits)

    def _set_evaluation_aside(self, waits: list[Fetch]) -> None:
        """Accumulation may run on from one epoch to the next, with evaluation in between."""
        end = self.feeds.evaluation_end(self.phases.free_since)
        if end is not None and not any(wait.feed.exhausted for wait in waits):
            end = waits[0].start if waits else end
            self._recorder.add(Pause("evaluation", self.phases.free_since, end))
            self.phases.free(end)

    def _take_batch(self) -> None:
        if batch := self.feeds.take():
            self.open.batches.append(batch)

    def _claim_waits(self, waits: list[Fetch]) -> None:
        self.phases.add_waits(waits)
        self.feeds.forget_waits()

    def _end_detected(self) -> None:
        if self.declared:
            return
        step = self.open
        # A framework's step may only have fetched the batch that this optimizer then trained on.
        own_batch = None in self._stepped and step.fed and step.passes
        another_optimizer = self._stepped and self._stepped.isdisjoint(step.optimizers)
        self._close(extend=bool(self.last and another_optimizer and not own_batch))

    def _close(
        self, *, extend: bool = False, joined: bool = False, error: BaseException | None = None
    ) -> None:
        step, now, mark = self.open, perf_counter(), self._clock.mark()
        start = self._floor if step.start is None else step.start
        record = Step(self.number - extend, start, now)
        record.mode, record.joined, record.attributes = step.mode, joined, step.attributes
        if self.global_offset is not None:
            record.global_number = record.number + self.global_offset
        if extend and not step.fed:  # a second pass over the batch that was counted
            for feed, samples in reversed(step.batches):
                feed.batches.appendleft(samples)
        elif not joined:
            self._count_items(step, record)
        record.items.update(step.items)
        if error is not None:
            record.failure = Failure.of(error)
            record.attributes.update(self._recorder.explain(error))
        elif self._recorder.settings.schedules(record.number):
            record.attributes.update(memory.attributes(self._clock.read_memory()))
        else:
            self._clock.read_memory(if_stale=True)
        self._clock.time(record, step.start_mark, mark)
        self._stepped = (self._stepped if extend else set()) | (step.optimizers or {None})
        if joined:
            self._stepped = set()
        self.number = record.number + 1
        self.last = record
        self._recorder.add(record)
        if record.number == 0:
            self._recorder.on_run_known()
        self._reset(now, mark)
        if step.batches:
            self._end_epoch_if_spent(step.batches[-1][0])

    def _count_items(self, step: OpenStep, record: Step) -> None:
        if not step.passes:
            self._take_batch()
        record.epoch = self.epoch
        for feed in dict.fromkeys(feed for feed, _ in step.batches):
            used = [samples for source, samples in step.batches if source is feed]
            extra = self.feeds.settle(feed, len(used), first_step=feed.epoch is None)
            record.inferred_samples += sum(used) + extra
            feed.epoch = feed.epoch or self.epoch or Epoch(next(self._epochs), feed.start)
            record.epoch = self.epoch or feed.epoch

    def _end_epoch_if_spent(self, feed: Feed) -> None:
        in_use = any(source is feed for source, _ in self.open.batches)
        spent = feed.exhausted and not feed.batches and not in_use
        if spent and feed.epoch and feed.epoch is not self.epoch and self.last:
            feed.epoch.end = feed.epoch.end or self.last.end

    def _reset(self, now: float, mark: Mark | None) -> None:
        for feed in (*self.open.fed, self.feeds.current):
            if feed is not None:
                feed.fetched = 0
        self._clock.release(self.open.start_mark)
        self._clock.seal()
        self.open, self.declared, self._floor = OpenStep(), False, now
        self.phases.free(now, mark)

    @staticmethod
    def _detach(step: OpenStep) -> None:
        if step.token is not None:
            context.detach(step.token)
            step.token = None
