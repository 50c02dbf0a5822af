"""What instrumentors of a training loop report: batches, phases, optimizers and declared steps."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch_otel.capture import stored
from torch_otel.capture.hooks.graphs import Graphs
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.batches import Fetch, LoaderPass, Size
from torch_otel.capture.steps.embedded import Shape
from torch_otel.capture.steps.machine import DECLARED, OpenStep, StepMachine
from torch_otel.capture.steps.threads import Threads
from torch_otel.model.records import (
    Amendment,
    Epoch,
    EpochEnded,
    LoaderWorkers,
    Prefetched,
    Sign,
)
from torch_otel.model.sites import Began


class DeclaredStep(NamedTuple):
    """A step whose bounds a framework or the user gives. End or cancel it exactly once."""

    machine: StepMachine
    step: OpenStep

    @property
    def trained(self) -> bool:
        return bool(self.step.passes or self.step.optimizers)

    def end(self, error: BaseException | None = None) -> None:
        self.machine.end_declared(self.step, error)

    def cancel(self) -> None:
        self.machine.cancel_declared(self.step)


class Loop:
    """Passes each report to the calling thread's step machine. Any thread may call it.

    What runs while a CUDA graph is captured isn't executed, so it goes to the graph instead.
    """

    def __init__(self, recorder: Recorder, threads: Threads, graphs: Graphs) -> None:
        self._recorder, self._threads, self._graphs = recorder, threads, graphs
        self._here, self._local, self._numbering = threads.here, threads.local, threads.numbering

    # Batches

    @property
    def fetching(self) -> bool:
        """Whether this thread is inside a loader."""
        return (self._local.steps or self._here()).fetching

    def new_loader_pass(self) -> LoaderPass:
        return LoaderPass(self._recorder.clock.now())

    def begin_fetch(self) -> float:
        steps = self._local.steps or self._here()
        steps.fetching = True
        return steps.mark()

    def end_fetch(
        self,
        loader: LoaderPass,
        start: float,
        error: BaseException | None,
        samples: int = 0,
        tokens: int = 0,
        *,
        opening: bool = False,
        under_no_grad: bool = False,
    ) -> None:
        """`opening` is `iter(loader)`, and `StopIteration` is the loader's end."""
        steps = self._local.steps or self._here()
        steps.fetching = False
        if error is None or stored.is_a(error, StopIteration):
            fetch = Fetch(loader, start, steps.mark(), opening, not loader.fetched_at)
            size = None if opening or error is not None else Size(samples, tokens)
            steps.fetched(fetch, size, under_no_grad=under_no_grad)

    def loader_started_workers(self, loader: LoaderPass, pids: list[int]) -> None:
        loader.workers = pids
        self._recorder.add(LoaderWorkers(pids))

    def begin_handover(self) -> float | None:
        """This thread is about to wait for something from another. None if that can't be a batch."""
        steps = self._threads.known()
        return steps.mark() if steps and steps.awaits_batch else None

    def batch_handed_over(self, start: float) -> None:
        steps = self._here()
        steps.open.handed_over_in = steps.open.passes
        steps.phases.add("phase", "data", start, steps.mark())

    def batch_prefetched(self, seconds: float) -> None:
        """This thread took that long to make a batch for the training thread."""
        self._recorder.add(Prefetched(threading.get_ident(), seconds))

    # Phases

    @property
    def in_phase(self) -> bool:
        return self._here().phases.current is not None

    def embeds(self, table: Shape, ids: Shape, *, is_first_work: bool) -> None:
        """A model looks these ids up in that table, with gradients."""
        if self._graphs.open and (graph := self._graphs.being_captured()):
            graph.embeddings.append((table, ids))
        else:
            self._here().embeds(table, ids, is_first_work=is_first_work)

    def embeds_without_gradients(self, length: int) -> None:
        if not self._graphs.open:
            self._here().embeds_without_gradients(length)

    def enter(
        self, name: str, microbatch: Mapping[str, Any] | None = None, *, after_loss: bool = False
    ) -> Began | None:
        """None where the phase isn't recorded, such as inside another."""
        if self._graphs.open and (graph := self._graphs.being_captured()):
            graph.trains |= name == "backward"
            return None
        return (self._local.steps or self._here()).enter(name, microbatch, after_loss=after_loss)

    def leave(self, phase: Began, error: BaseException | None = None) -> None:
        (self._local.steps or self._here()).leave(phase, error)

    def enter_autograd(self) -> StepMachine:
        """This thread is about to block while autograd works for it, perhaps on another thread."""
        self._threads.in_backward.append(steps := self._local.steps or self._here())
        return steps

    def leave_autograd(self, entered: StepMachine) -> None:
        self._threads.in_backward.remove(entered)

    def begin_schedule(self, attributes: Mapping[str, Any], *, trains: bool) -> None:
        """A pipeline starts on a batch. Until it ends, only its microbatches have phases."""
        if not (self._graphs.open and self._graphs.being_captured()):
            self._here().begin_schedule(attributes, trains=trains)

    def end_schedule(self, error: BaseException | None = None) -> None:
        self._here().end_schedule(error)

    def trains_on_device(self, index: int) -> None:
        if self._here().drives:
            self._recorder.device.use(index, trains=True)

    def evaluation_began(self) -> None:
        self._here().evaluation_began()

    def evaluation_ended(self) -> None:
        self._here().evaluation_ended()

    def trainer_is_stopping(self) -> None:
        self._recorder.add(Sign("stopping"))

    def shadow_step(self) -> None:
        """This rank is out of data under `join()`, and has matched one of its peers' iterations."""
        self._here().shadow()

    # Optimizers

    @property
    def optimizer_depth(self) -> int:
        return (self._local.steps or self._here()).optimizer_depth

    def optimizer_made(self, key: Hashable, parameters: frozenset[int] = frozenset()) -> None:
        """`parameters` tell its model from another."""
        self._numbering.optimizer_made(key, parameters)
        self._here().interlude()

    def optimizer_gone(self, key: Hashable) -> None:
        self._numbering.optimizer_gone(key)

    def enter_optimizer(self, depth: int) -> None:
        if not (self._graphs.open and self._graphs.being_captured()):
            (self._local.steps or self._here()).enter_optimizer(depth)

    def leave_optimizer(self, depth: int, key: Hashable) -> None:
        if self._graphs.open and (graph := self._graphs.being_captured()):
            graph.optimizers[key] = None
        else:
            (self._local.steps or self._here()).leave_optimizer(depth, key)

    # Declared steps and epochs

    @property
    def in_declared_step(self) -> bool:
        return self._here().state is DECLARED

    def declare_step(self, *, mode: str = "train", explicit: bool = False) -> DeclaredStep | None:
        """None inside a step that ranks as high."""
        if self._graphs.open and self._graphs.being_captured():
            return None
        steps = self._here()
        step = steps.declare(explicit=explicit, mode=mode)
        return DeclaredStep(steps, step) if step else None

    @property
    def in_epoch(self) -> bool:
        return self._numbering.epoch is not None

    def begin_epoch(self, mode: str, number: int) -> None:
        if self._here().drives:
            self._numbering.epoch = Epoch(number, self._recorder.clock.now(), mode)

    def end_epoch(self) -> None:
        if self._here().drives and (epoch := self._numbering.epoch):
            self._numbering.epoch = None
            self._recorder.add(EpochEnded(epoch, self._recorder.clock.now()))

    # What is known of a step

    @property
    def step_number(self) -> int | None:
        """Of the step under way or the next. None on a thread that doesn't drive the steps."""
        return self._numbering.number if self._here().drives else None

    def leave_unmeasured(self, why: str) -> None:
        """The step under way, or the next, is no fair sample."""
        now = self._recorder.clock.now()
        self._here().phases.note("unmeasured", why, now, now)

    def set_global_step(self, number: int) -> None:
        steps, numbering = self._here(), self._numbering
        if steps.is_second_trainer:
            return
        if numbering.global_offset != (offset := number - numbering.number):
            numbering.global_offset = offset
            steps.publish_position()

    def add_items(self, items: dict[str, float]) -> None:
        self._here().add_items(items)

    def add_trainer_flops(self, count: float) -> None:
        """A count from `add_items` outranks it."""
        self._here().open.trainer_flops += count

    def step_key(self) -> object:
        """Names the step under way on this thread, for `annotate_step`."""
        return (self._local.steps or self._here()).open.key

    def annotate_step(self, attributes: Mapping[str, Any], key: object = None) -> None:
        """Add attributes to the step under way, or to an earlier one that isn't exported yet."""
        step = self._here().open
        if key is None or key is step.key:
            step.attributes.update(attributes)
        else:
            self._recorder.add(Amendment(key, attributes=attributes))
