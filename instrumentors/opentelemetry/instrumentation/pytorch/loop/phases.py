"""Forward and backward passes, and the end of evaluation."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.dynamo import unseen

from torch_otel.model.records import Began
from torch_otel.probe import (
    Call,
    Function,
    Probe,
    guarded,
)


def install(probe: Probe) -> None:
    def backward(call: Call) -> Iterator[None]:
        loop, phase = probe.loop, None
        # `autograd.grad` comes this way too, as part of a forward pass or a compilation.
        if call.kwargs.get("accumulate_grad"):
            for loss in call.args[0][:1]:
                if isinstance(loss, torch.Tensor) and not loss.is_cpu and not loss.is_meta:
                    loop.trains_on_device(loss.get_device())
            phase = loop.enter("backward")
        entered = loop.enter_autograd()
        try:
            yield
        finally:
            loop.leave_autograd(entered)
            if phase:
                loop.leave(phase, call.error)

    @guarded
    def back_in_training() -> None:
        probe.loop.evaluation_ended()

    def watch_train(original: Function) -> Function:
        @unseen
        def train(self: Any, *args: Any, **kwargs: Any) -> Any:  # runs per module: kept bare
            evaluating = not getattr(self, "training", True)  # a frozen script has none
            result = original(self, *args, **kwargs)
            if evaluating and self.training and not torch.compiler.is_dynamo_compiling():
                back_in_training()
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

    def begin(self, root: object) -> None:
        loop = self._probe.loop
        training = torch.is_grad_enabled() and getattr(root, "training", True)
        if (training or loop.in_declared_step) and (phase := loop.enter("forward")):
            self._local.running = id(root), phase

    def end(self, root: object, error: BaseException | None = None) -> None:
        loop, running = self._probe.loop, self._local.running
        if running and running[0] == id(root):
            self._local.running = None
            loop.leave(running[1], error)
        elif not torch.is_grad_enabled() and not loop.in_phase:
            loop.evaluation_ended()
