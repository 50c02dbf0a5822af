"""Optimizer steps, from torch's global hooks, and the steps that a GradScaler skips."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.checks import Checks
from opentelemetry.instrumentation.pytorch.dynamo import skip_frame
from torch.optim import optimizer as optim

from torch_otel.probe import (
    Call,
    Probe,
    guarded,
    stored,
)

_OPTIMIZER_FILE = optim.Optimizer.profile_hook_step.__code__.co_filename


class _Local(threading.local):
    in_wrapper = False


_local = _Local()


def as_one_step(probe: Probe, call: Call, optimizer: object) -> Iterator[None]:
    """A hook's body, for a call that counts as one step however often it runs the optimizer."""
    if _local.in_wrapper:
        return
    loop, depth = probe.loop, _depth() + 1
    loop.enter_optimizer(depth)
    _local.in_wrapper = True
    try:
        yield
    finally:
        _local.in_wrapper = False
    if call.error is None:
        loop.leave_optimizer(depth, id(optimizer))


def install(probe: Probe) -> None:
    known: set[int] = set()

    def track(optimizer: Any) -> None:
        if id(optimizer) not in known:
            known.add(id(optimizer))
            probe.loop.optimizer_made(id(optimizer), _parameters(optimizer))
            weakref.finalize(optimizer, forget, id(optimizer)).atexit = False

    @guarded
    def forget(key: int) -> None:
        known.discard(key)
        probe.loop.optimizer_gone(key)

    @guarded
    def before() -> None:
        if not _local.in_wrapper:
            loop = probe.loop
            loop.enter_optimizer(_depth() if loop.optimizer_depth else 1)

    @guarded
    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if (checks := Checks.current) and checks.replicas.examined_in >= 0:
            checks.replicas.updated(lambda: _parameters(optimizer))
        if not _local.in_wrapper:
            loop = probe.loop
            track(optimizer)  # one that was unpickled or copied has run no constructor
            loop.leave_optimizer(
                1 if loop.optimizer_depth == 1 else max(_depth(), 1), id(optimizer)
            )

    def scaled_step(call: Call) -> Iterator[None]:
        return as_one_step(probe, call, call.argument(1, "optimizer"))

    def construct(call: Call) -> Iterator[None]:
        yield
        track(call.args[0])

    # A compiled optimizer keeps its graphs and breaks if Dynamo traces through the pre-hook, which
    # then doesn't run, and steps out for the post-hook. Every optimizer imports Dynamo.
    @skip_frame
    def pre_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            before()

    def add_post_hook(dynamo: Any) -> None:
        probe.on_undo(optim.register_optimizer_step_post_hook(dynamo.disable(after)).remove)

    probe.on_undo(optim.register_optimizer_step_pre_hook(pre_hook).remove)
    probe.when_imported("torch._dynamo", add_post_hook)
    probe.patches.applied.append("Optimizer.step hooks")
    probe.observe(optim.Optimizer, "__init__", construct)
    probe.observe(torch.amp.GradScaler, "step", scaled_step)
    for optimizer in _existing():
        track(optimizer)


def _parameters(optimizer: object) -> frozenset[int]:
    """Their addresses. A weak reference to one would break `torch.utils.swap_tensors`."""
    groups = stored.field(optimizer, "param_groups")
    listed = (
        (group.get("params") for group in groups if type(group) is dict)
        if type(groups) is list
        else ()
    )
    return frozenset(id(each) for own in listed if type(own) is list for each in own)


def _existing() -> list[Any]:
    """Those made before we were instrumenting. Without them, each backward pass would be a step."""
    classes, found = [optim.Optimizer], []
    while classes:
        found.append(classes.pop())
        classes += found[-1].__subclasses__()
    # A constructor marks its class's `step`, so most processes are spared the search.
    used = {cls for cls in found if getattr(cls.step, "hooked", False)}
    return [each for each in gc.get_referrers(*used) if type(each) in used] if used else []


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
