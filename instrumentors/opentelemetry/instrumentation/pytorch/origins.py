"""Who issued a collective. Other instrumentors leave marks here for the tap to read."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from torch_otel.model import names
from torch_otel.model.records import Collective

_PLUMBING = ("torch.distributed", "torch._ops", "torch_otel", "opentelemetry", "typing_extensions")


class Scope(NamedTuple):
    origin: str
    detail: tuple[str, Any] | None = None
    blocking: bool = False
    """The caller waits for each of its collectives in C++, where we can't see the wait."""


class _Local(threading.local):
    scope: Scope | None = None


local = _Local()


class Marks:
    buckets: int | None = None
    """DDP buckets issued since its last forward pass. None if no DDP model has run."""
    torchrec = False


def within(scope: Scope) -> Iterator[None]:
    """A hook's body."""
    outer, local.scope = local.scope, scope
    yield
    local.scope = outer


def assign(call: Collective) -> None:
    if scope := local.scope:
        call.origin, call.detail = scope.origin, scope.detail
        call.blocking |= scope.blocking
    elif Marks.buckets is not None and call.name == "all_reduce" and _in_gradient_hook():
        call.origin = "ddp"
        if call.dtype is not torch.int32:  # that is the map of used parameters
            call.detail = names.DDP_BUCKET, Marks.buckets  # DDP issues them in order
            Marks.buckets += 1
    elif Marks.torchrec and _caller().startswith("torchrec."):
        call.origin = "torchrec"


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
