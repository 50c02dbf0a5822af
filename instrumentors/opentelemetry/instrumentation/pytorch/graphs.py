"""CUDA graphs: when one is being captured, and each replay. torch 2.8 to 2.16.

These patches are on whichever instrumentors are, since no event may be touched during a capture.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from torch_otel.probe import Call, Probe

if TYPE_CHECKING:
    from torch_otel.probe import Graph


def install(probe: Probe) -> None:
    captured: WeakKeyDictionary[Any, Graph] = WeakKeyDictionary()

    def begin(call: Call) -> Iterator[None]:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        graph = probe.graphs.begin_capture(device)
        yield
        if call.error is None:
            captured[call.args[0]] = graph
        else:
            probe.graphs.end_capture(graph)

    def end(call: Call) -> Iterator[None]:
        try:
            yield
        finally:
            if graph := captured.get(call.args[0]):
                probe.graphs.end_capture(graph)

    def replay(call: Call) -> Iterator[None]:
        if running := probe.graphs.begin_replay(captured.get(call.args[0])):
            try:
                yield
            finally:
                probe.graphs.end_replay(running, call.error)

    probe.observe(torch.cuda.CUDAGraph, "capture_begin", begin)
    probe.observe(torch.cuda.CUDAGraph, "capture_end", end)
    probe.observe(torch.cuda.CUDAGraph, "replay", replay)
    if hasattr(torch.cuda.CUDAGraph, "capture_end_pre"):  # `capture_end` in two halves
        probe.observe(torch.cuda.CUDAGraph, "capture_end_pre", end)
