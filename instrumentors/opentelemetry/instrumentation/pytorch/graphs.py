"""CUDA graphs: when one is being captured, and each replay. torch 2.8 to 2.16.

These patches are on whichever instrumentors are, since no event may be touched during a capture.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from opentelemetry.instrumentation.pytorch.graph_marks import GraphMarks, can_mark

from torch_otel.probe import Call, Probe, guarded

if TYPE_CHECKING:
    from torch_otel.probe import Graph


class Seen:
    """Whether this process has captured a graph."""

    any = False


def install(probe: Probe) -> None:
    captured: WeakKeyDictionary[Any, Graph] = WeakKeyDictionary()

    @guarded  # a fault here must not hide the capture
    def new_marks(cuda_graph: Any) -> GraphMarks | None:
        if not can_mark(cuda_graph):
            return None
        cuda_graph.retain_object(marks := GraphMarks())
        return marks

    def begin(call: Call) -> Iterator[None]:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        Seen.any, marks = True, new_marks(call.args[0])
        graph = probe.graphs.begin_capture(device, marks)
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

    def finalize(call: Call) -> None:
        if (graph := captured.get(call.args[0])) and isinstance(graph.marks, GraphMarks):
            graph.marks.find_nodes(call.args[0])

    def replay(call: Call) -> Iterator[None]:
        graph = captured.get(call.args[0])
        if graph and isinstance(graph.marks, GraphMarks) and not graph.marks.are_in(call.args[0]):
            graph.marks = None
        if running := probe.graphs.begin_replay(graph):
            try:
                yield
            finally:
                probe.graphs.end_replay(running, call.error)

    probe.observe(torch.cuda.CUDAGraph, "capture_begin", begin)
    probe.observe(torch.cuda.CUDAGraph, "capture_end", end)
    probe.observe(torch.cuda.CUDAGraph, "replay", replay)
    if hasattr(torch.cuda.CUDAGraph, "capture_end_pre"):  # `capture_end` in two halves
        probe.observe(torch.cuda.CUDAGraph, "capture_end_pre", end)
        probe.observe(torch.cuda.CUDAGraph, "capture_end_post", finalize)
