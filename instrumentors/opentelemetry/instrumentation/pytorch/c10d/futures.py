"""On the `nccl2` backend of torch 2.14 and 2.15, asking a `Work` for its future is a wait.

It makes the caller's stream wait for the collective. We never ask, but DDP does so in C++ for each
bucket, and so may the job. Unless those waits are marked, a late peer looks like a slow backward.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from torch_otel.model.sites import Began, Issued
from torch_otel.probe import Probe, guarded

_BACKENDS = ("ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_MOST_HOOKS = 4096


def make_streams_wait(backend: object) -> bool:
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    return type(backend).__name__ in _BACKENDS and release < (2, 16)


class _Local(threading.local):
    wait: Began | None = None
    node: Any = None
    """The gradient accumulator whose hooks are running."""


class BucketWaits:
    """Marks DDP's wait from each bucket's launch to the end of the hook that launched it.

    Only a later hook on the same autograd node runs at that point. A node can't be given one while
    it runs, so a step in which a new node launches a bucket goes unmeasured, and the next doesn't.
    Autograd's device thread calls this.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe, self._local = probe, _Local()
        self._handles: list[Any] = []
        probe.on_undo(self._remove_hooks)

    def launched(self, bucket: Issued) -> None:
        local, node = self._local, torch._C._current_autograd_node()
        if node is None or node is local.node:
            return
        if local.node is not None:
            self._missed(local.node)
        local.node, local.wait = node, self._probe.communication.begin_wait([bucket])
        torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)

    @guarded
    def _after_hooks(self, *gradients: object) -> None:
        local = self._local
        wait, local.wait, local.node = local.wait, None, None
        self._probe.communication.end_wait(wait)

    @guarded
    def _after_backward(self) -> None:
        if self._local.node is not None:
            self._missed(self._local.node)

    def _missed(self, node: Any) -> None:
        self._after_hooks()
        self._probe.communication.waited_unseen()
        if len(self._handles) < _MOST_HOOKS:  # that node has finished, so it can take a hook now
            self._handles.append(node.register_hook(self._after_hooks))

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
