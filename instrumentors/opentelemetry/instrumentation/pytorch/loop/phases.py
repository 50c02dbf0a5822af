"""Forward and backward passes, and the end of evaluation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.observing import Call, observe, skip_frame

from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Function, Patches
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model.records import Phase


def install(patches: Patches, runtime: Runtime) -> None:
    def backward(call: Call) -> Iterator[None]:
        steps = runtime.recorder.steps
        # `autograd.grad` comes this way too, as part of a forward pass or a compilation.
        if call.kwargs.get("accumulate_grad") and (phase := steps.enter("backward")):
            yield
            steps.leave(phase, call.error)

    @guarded
    def back_in_training() -> None:
        runtime.recorder.steps.evaluation_ended()

    def watch_train(original: Function) -> Function:
        @skip_frame
        def train(self: Any, *args: Any, **kwargs: Any) -> Any:  # runs per module: kept bare
            evaluating = not getattr(self, "training", True)  # a frozen script has none
            result = original(self, *args, **kwargs)
            if evaluating and self.training and not torch.compiler.is_dynamo_compiling():
                back_in_training()
            return result

        return train

    # Private, torch 2.8 to 2.16. Tensor subclasses and Dynamo know `backward` by its identity.
    observe(patches, torch.autograd, "_engine_run_backward", backward)
    patches.wrap(torch.nn.Module, "train", watch_train)


class ForwardPasses:
    """Those of a wrapper's root modules. One without gradients is evaluation."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._running: tuple[int, Phase] | None = None

    def begin(self, root: object) -> None:
        steps = self._runtime.recorder.steps
        training = torch.is_grad_enabled() and getattr(root, "training", True)
        if (training or steps.declared) and (phase := steps.enter("forward")):
            self._running = id(root), phase

    def end(self, root: object, error: BaseException | None = None) -> None:
        steps = self._runtime.recorder.steps
        if self._running and self._running[0] == id(root):
            (_, phase), self._running = self._running, None
            steps.leave(phase, error)
        elif not torch.is_grad_enabled() and steps.phases.current is None:
            steps.evaluation_ended()
