"""Who issued a collective. Other instrumentors leave marks here for the tap to read."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from torch_otel.model import names

_PLUMBING = ("torch.distributed", "torch._ops", "torch_otel", "opentelemetry", "typing_extensions")


class Scope(NamedTuple):
    """Who is issuing the calls that a thread makes for a while."""

    origin: str
    detail: tuple[str, Any] | None = None
    blocking: bool = False
    """The caller waits for each of its collectives in C++, where we can't see the wait."""


_UNKNOWN, _TORCHREC, _DDP = Scope("other"), Scope("torchrec"), Scope("ddp")
_DEEPSPEED = Scope("deepspeed")


class _Local(threading.local):
    scope: Scope | None = None
    at_end: Callable[[], object] | None = None


_local = _Local()


class Seen:
    """Which libraries have run in this process. A job that uses none pays for no check."""

    buckets: int | None = None
    """DDP buckets issued since its last forward pass. None if no DDP model has run."""
    torchrec = False
    deepspeed = False


def within(scope: Scope) -> Iterator[None]:
    """A hook's body."""
    outer, _local.scope = _local.scope, scope
    try:
        yield
    finally:
        _local.scope = outer
        at_end_of_scope(None)


def at_end_of_scope(callback: Callable[[], object] | None) -> None:
    """Call it when a scope next ends on this thread, or sooner if another takes its place."""
    earlier, _local.at_end = _local.at_end, callback
    if earlier is not None:
        earlier()


def of(operation: str, dtype: object) -> Scope:
    """For the call that this thread is issuing."""
    if scope := _local.scope:
        return scope
    if Seen.deepspeed and _caller().startswith("deepspeed."):
        return _DEEPSPEED
    if Seen.buckets is not None and operation == "all_reduce" and _in_gradient_hook():
        if dtype is torch.int32:  # that is the map of used parameters
            return _DDP
        Seen.buckets += 1  # DDP issues them in order
        return of_bucket(Seen.buckets - 1)
    return _TORCHREC if Seen.torchrec and _caller().startswith("torchrec.") else _UNKNOWN


@functools.lru_cache(maxsize=1024)
def of_bucket(index: int) -> Scope:
    return Scope("ddp", (names.DDP_BUCKET, index))


def _in_gradient_hook() -> bool:
    """DDP's reducer is C++ that runs as a gradient is accumulated. torch 2.8 to 2.16."""
    node = torch._C._current_autograd_node()
    return type(node).__name__ == "AccumulateGrad"


def _caller() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__", ""))
        if not module.startswith(_PLUMBING):
            return module
        frame = frame.f_back
    return ""
