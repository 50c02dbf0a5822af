"""Optimizer steps, from torch's global hooks, and the steps that a GradScaler skips."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.observing import Call, observe, skip_frame
from torch.optim import optimizer as optim

from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime

_OPTIMIZER_FILE = optim.Optimizer.profile_hook_step.__code__.co_filename


class _Local(threading.local):
    scaling = False


def install(patches: Patches, runtime: Runtime) -> None:
    local = _Local()

    @guarded
    def before() -> None:
        if not local.scaling:
            steps = runtime.recorder.steps
            steps.enter_optimizer(_depth() if steps.optimizer_depth else 1)

    @guarded
    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not local.scaling:
            steps = runtime.recorder.steps
            steps.leave_optimizer(
                1 if steps.optimizer_depth == 1 else max(_depth(), 1), id(optimizer)
            )

    def scaled_step(call: Call) -> Iterator[None]:
        if local.scaling:
            return
        steps, depth = runtime.recorder.steps, _depth() + 1
        steps.enter_optimizer(depth)
        local.scaling = True
        yield
        local.scaling = False
        if call.error is None:
            steps.leave_optimizer(depth, id(call.argument(1, "optimizer")))

    def construct(call: Call) -> Iterator[None]:
        yield
        runtime.recorder.steps.new_optimizer()

    # A compiled optimizer keeps its graphs and breaks if Dynamo traces through the pre-hook, which
    # then doesn't run, and steps out for the post-hook. Every optimizer imports Dynamo.
    @skip_frame
    def pre_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            before()

    def add_post_hook(dynamo: Any) -> None:
        patches.on_undo(optim.register_optimizer_step_post_hook(dynamo.disable(after)).remove)

    patches.on_undo(optim.register_optimizer_step_pre_hook(pre_hook).remove)
    patches.when_imported("torch._dynamo", add_post_hook)
    patches.applied.append("Optimizer.step hooks")
    observe(patches, optim.Optimizer, "__init__", construct)
    observe(patches, torch.amp.GradScaler, "step", scaled_step)


def _depth() -> int:
    """Optimizer steps on the stack. A counter alone would go wrong: one that raises has no post-hook."""
    depth = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_filename == _OPTIMIZER_FILE and code.co_name == "wrapper":
            depth += 1
        frame = frame.f_back
    return depth
