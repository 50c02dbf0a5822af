"""Forward and backward passes, and the end of evaluation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.observing import Call, observe, skip_frame

from torch_otel.guard import guarded
from torch_otel.patches import Function, Patches
from torch_otel.recorder import Recorder
from torch_otel.runtime import Runtime


def install(patches: Patches, runtime: Runtime) -> None:
    def backward(call: Call) -> Iterator[None] | None:
        # `autograd.grad` comes this way too, as part of a forward pass or a compilation.
        return (
            phase(runtime.recorder, call, "backward")
            if call.kwargs.get("accumulate_grad")
            else None
        )

    @guarded
    def back_in_training() -> None:
        runtime.recorder.steps.evaluation_ended()

    def watch_train(original: Function) -> Function:
        @skip_frame
        def train(self: Any, *args: Any, **kwargs: Any) -> Any:  # runs per module: kept bare
            evaluating = not self.training
            result = original(self, *args, **kwargs)
            if evaluating and self.training and not torch.compiler.is_dynamo_compiling():
                back_in_training()
            return result

        return train

    # Private, torch 2.8 to 2.16. Tensor subclasses and Dynamo know `backward` by its identity.
    observe(patches, torch.autograd, "_engine_run_backward", backward)
    patches.wrap(torch.nn.Module, "train", watch_train)


def phase(recorder: Recorder, call: Call, name: str) -> Iterator[None]:
    """A hook's body."""
    if entered := recorder.steps.enter(name):
        yield
        recorder.steps.leave(entered, call.error)


def forward(recorder: Recorder, call: Call) -> Iterator[None]:
    """A hook's body for a root module's forward pass, which without gradients is evaluation."""
    if torch.is_grad_enabled() or recorder.steps.declared:
        yield from phase(recorder, call, "forward")
    else:
        yield
        recorder.steps.evaluation_ended()
