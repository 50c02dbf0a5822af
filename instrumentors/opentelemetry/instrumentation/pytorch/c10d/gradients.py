"""DDP's wait for its buckets at the end of backward, which is in C++. torch 2.8 to 2.16.

DDP queues that wait as one of autograd's final callbacks once it has issued its last bucket. Ours is
queued at the first bucket, so it runs just before, and it queues another that runs just after.
"""

from __future__ import annotations

import functools

import torch
from opentelemetry.instrumentation.pytorch.c10d.completions import Completions

from torch_otel.model.sites import Began, Issued
from torch_otel.probe import Probe, guarded

_MOST_PASSES = 16


class GradientWaits:
    """Autograd's threads call it. Each backward pass has its own entry."""

    def __init__(self, probe: Probe, completions: Completions) -> None:
        self._probe, self._completions = probe, completions
        self._buckets: dict[int, list[Issued]] = {}
        self._queue = torch.autograd.Variable._execution_engine.queue_callback

    def add(self, bucket: Issued) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass in self._buckets:
            self._buckets[backward_pass].append(bucket)
        elif backward_pass >= 0:
            if len(self._buckets) >= _MOST_PASSES:  # a pass that raises runs no callback
                self._buckets.clear()
            self._buckets[backward_pass] = [bucket]
            self._queue(functools.partial(self._before_wait, backward_pass))

    @guarded
    def _before_wait(self, backward_pass: int) -> None:
        communication = self._probe.communication
        if wait := communication.begin_wait(self._buckets.pop(backward_pass, ())):
            self._queue(functools.partial(self._after_wait, wait))

    @guarded
    def _after_wait(self, wait: Began) -> None:
        self._completions.catch_up(wait.calls)
        self._probe.communication.end_wait(wait)
