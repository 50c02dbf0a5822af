"""Values that the job reads back from a GPU: at which lines, how often, and at what cost.

`item()`, `float()` and `if tensor:` all end in one operator, which gets a kernel of ours for CUDA
tensors alone. While the host waits there it issues nothing, and while it then issues the next work
the GPU has none. Without the read the two would overlap, so it costs the shorter of them.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.dynamo import unseen

from torch_otel.model.records import Place
from torch_otel.probe import Call, Probe

_MOST_PLACES, _MOST_TOLD = 64, 4
_TOLD_AGAIN_AT = 1.2
_BELOW_AUTOGRAD = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.AutogradOther)


@dataclass
class _Reads:
    calls: int = 0
    waited: float = 0.0
    lost: float = 0.0


class _Counter:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._by_place: dict[Place, _Reads] = {}
        self._since = self._told_at = 0
        """The step at which counting began, and the steps since then that have been told of."""
        self._last_end: float | None = None

    def after_step(self, next_step: int) -> None:
        self._last_end, steps = None, next_step - self._since
        if not self._since:
            if self._probe.process.device_index is not None and torch.cuda.is_initialized():
                self._since = next_step
                self._watch()
        elif steps > self._told_at * _TOLD_AGAIN_AT:
            self._told_at = steps
            often = [each for each in self._by_place.copy().items() if each[1].calls > steps]
            if costliest := heapq.nlargest(_MOST_TOLD, often, key=lambda each: each[1].lost):
                entries = ({**asdict(r), "steps": steps, "place": at} for at, r in costliest)
                self._probe.process.observe("reads", entries)

    def _watch(self) -> None:
        proceed = torch.ops.aten._local_scalar_dense.default._handle.redispatch_boxed

        @unseen
        def _read_back(keys: Any, tensor: Any) -> Any:
            return proceed(keys & _BELOW_AUTOGRAD, tensor)

        library = torch.library.Library("aten", "IMPL")
        self._probe.on_undo(library._destroy)
        kernel = self._probe.observed(_read_back, self.count)
        library.impl("_local_scalar_dense", kernel, "AutogradCUDA", with_keyset=True)

    def count(self, call: Call) -> Iterator[None]:
        if not self._since or self._probe.loop.step_number is None or torch.compiler.is_compiling():
            return
        start = self._probe.now()
        yield
        end, place = self._probe.now(), self._probe.users_place()
        if place and (place in self._by_place or len(self._by_place) < _MOST_PLACES):
            reads = self._by_place.setdefault(place, _Reads())
            reads.calls += 1
            reads.waited += end - start
            reads.lost += min(end - start, start - (self._last_end or start))
        self._last_end = end


def install(probe: Probe) -> None:
    if probe.settings.device_timing_every:
        counter = _Counter(probe)
        probe.on_undo(probe.process.after_each_step(counter.after_step))
        for owner in (torch.cuda.Stream, torch.cuda.Event, torch.cuda):
            probe.observe(owner, "synchronize", counter.count)
