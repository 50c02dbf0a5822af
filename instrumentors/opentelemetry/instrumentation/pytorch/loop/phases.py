"""Forward and backward passes, and the signs of evaluation."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import modules
from opentelemetry.instrumentation.pytorch.checks import Checks
from opentelemetry.instrumentation.pytorch.dynamo import unseen
from opentelemetry.instrumentation.pytorch.loop import flops

from torch_otel.model import names
from torch_otel.model.sites import Began
from torch_otel.probe import (
    Call,
    Function,
    Probe,
    guarded,
    stored,
)

_SCALING = ("MulBackward", "DivBackward", "ToCopyBackward")
_MOST_SCALINGS = 4
_NOTED_EVERY = 32
_next_node = torch.autograd._get_sequence_nr  # private: torch 2.8 to 2.16


class _Nodes(threading.local):
    """Autograd numbers the nodes that a thread makes. These are how far it had got."""

    after_forward = after_backward = 0


_nodes = _Nodes()


def has_built_no_graph() -> bool:
    """Since this thread's last backward pass."""
    return bool(_next_node() == _nodes.after_backward)


def _was_computed_after_forward(loss: Any) -> bool:
    """A model that returns its loss leaves only scaling to do, and the time is then something else's."""
    after_forward = _nodes.after_forward
    if after_forward <= _nodes.after_backward or _next_node() == after_forward:
        return False
    node = torch.Tensor.grad_fn.__get__(loss)
    for _ in range(_MOST_SCALINGS):
        if not type(node).__name__.startswith(_SCALING):
            break
        node = node.next_functions[0][0]
    return node is not None and bool(node._sequence_nr() >= after_forward)


def install(probe: Probe) -> None:
    noted: tuple[int, int] | None = None
    passes = itertools.count()

    @guarded
    def note_resources() -> None:
        """Once the job trains, it has chosen its device and its threads. A forked child has a new loop."""
        nonlocal noted
        if noted != (noted := (id(probe.loop), torch.get_num_threads())):
            notes: dict[str, Any] = {names.RUN_THREADS: noted[1]}
            if (index := probe.process.device_index) is not None and torch.cuda.is_initialized():
                notes[names.RUN_DEVICE] = torch.cuda.get_device_name(index)
            probe.process.add_run_notes(notes)

    def backward(call: Call) -> Iterator[None]:
        loop, phase = probe.loop, None
        # `autograd.grad` comes this way too, as part of a forward pass or a compilation.
        if call.keywords.get("accumulate_grad"):
            given = call.args[0]
            loss = given[0] if given and stored.is_a(given[0], torch.Tensor) else None
            if loss is not None and (index := torch.Tensor.get_device(loss)) >= 0:
                loop.trains_on_device(index)  # it is -1 for the CPU and for a meta tensor
            after_loss = loss is not None and _was_computed_after_forward(loss)
            phase = loop.enter("backward", after_loss=after_loss)
            if phase and ((count := next(passes)) < _NOTED_EVERY or not count % _NOTED_EVERY):
                note_resources()
            # Outside a phase it may be a pipeline that is inferring shapes, from uninitialized inputs.
            is_training = phase or (loop.in_phase and torch._C._current_graph_task_id() < 0)
            if loss is not None and is_training and (checks := Checks.current):
                checks.before_backward(loss)
        entered = loop.enter_autograd()
        try:
            yield
        finally:
            loop.leave_autograd(entered)
            _nodes.after_backward = _next_node()
            if phase:
                loop.leave(phase, call.error)

    mode_of = guarded(modules.is_training)

    @guarded
    def note_mode(module: object, before: bool) -> None:
        if modules.is_training(module) is before:
            return
        if before:
            probe.loop.evaluation_began()
        else:
            probe.loop.evaluation_ended()

    def watch_train(original: Function) -> Function:
        @unseen
        def train(self: Any, *args: Any, **kwargs: Any) -> Any:  # runs per module: kept bare
            before = None if torch.compiler.is_dynamo_compiling() else mode_of(self)
            result = original(self, *args, **kwargs)
            if before is not None:
                note_mode(self, before)
            return result

        return train

    # Private, torch 2.8 to 2.16. Tensor subclasses and Dynamo know `backward` by its identity.
    probe.observe(torch.autograd, "_engine_run_backward", backward)
    probe.patches.wrap(torch.nn.Module, "train", watch_train)


class _Local(threading.local):
    running: tuple[int, Began] | None = None


class ForwardPasses:
    """Those of a wrapper's root modules, on any thread. One without gradients is evaluation."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._local = probe, _Local()
        self._has_estimate = False

    def begin(self, root: object, inputs: object) -> None:
        loop = self._probe.loop
        training = torch.is_grad_enabled() and modules.is_training(root) is not False
        if training and (checks := Checks.current) and checks.inputs.is_due:
            checks.before_forward(inputs)
        if (training or loop.in_declared_step) and (phase := loop.enter("forward")):
            self._local.running = id(root), phase
            if not self._has_estimate:
                self._has_estimate = True
                self._estimate(root)
        elif not torch.is_grad_enabled():
            loop.evaluation_began()

    def end(self, root: object, error: BaseException | None = None) -> None:
        loop, running = self._probe.loop, self._local.running
        if running and running[0] == id(root):
            self._local.running, _nodes.after_forward = None, _next_node()
            loop.leave(running[1], error)
        elif not torch.is_grad_enabled() and not loop.in_phase:
            loop.evaluation_ended()

    @guarded
    def _estimate(self, root: object) -> None:
        if stored.is_a(root, torch.nn.Module) and (count := flops.per_token(root)):
            self._probe.process.add_run_notes({names.RUN_FLOPS_PER_TOKEN: count})
