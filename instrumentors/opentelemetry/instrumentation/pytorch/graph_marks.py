"""Events inside a CUDA graph, around its waits for communication. torch 2.14 to 2.16, on CUDA.

Each is a node in line on the capturing stream, so the order of the job's work stays as it is. For the
length of a replay's launch, the nodes point at fresh events from the pool. At all other times they point
at the events that they were captured with, which live as long as the graph, whatever becomes of us.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.cuda_runtime import CudaRuntime

from torch_otel.probe import stored


def can_mark(graph: object) -> bool:
    """A job that keeps the graph's template may copy it, and the copy could outlive our events."""
    return bool(torch.version.cuda) and stored.field(graph, "_keep_graph") is False


class GraphMarks:
    """The job's graph keeps it alive. It never refers to that graph."""

    def __init__(self) -> None:
        self._runtime = CudaRuntime()
        self._resting: list[Any] = []
        self._nodes: list[int] = []
        self._executable = 0

    def __len__(self) -> int:
        return len(self._resting)

    def add(self, stream: int) -> None:
        _, index, device_type = torch._C._cuda_getCurrentStream(torch.cuda.current_device())
        self._resting.append(torch._C._CudaEventBase(enable_timing=True, external=True))
        self._resting[-1].record(
            torch.cuda.Stream(stream_id=stream, device_index=index, device_type=device_type)
        )

    def find_nodes(self, graph: Any) -> None:
        """Call it once the graph is instantiated, and before torch destroys its template."""
        torch._C._CUDAGraph.enable_debug_mode(graph)  # keeps the template, which nodes are part of
        by_event = self._runtime.event_nodes(graph.raw_cuda_graph())
        self._nodes = [by_event[event.cuda_event] for event in self._resting]
        self._executable = graph.raw_cuda_graph_exec()

    def are_in(self, graph: Any) -> bool:
        """Not after the job has reset it, or instantiated it anew."""
        return bool(graph._has_graph_exec and graph.raw_cuda_graph_exec() == self._executable)

    def aim(self, events: Sequence[Any]) -> None:
        try:
            self._runtime.set_events(self._executable, self._nodes, events)
        except RuntimeError:
            self.rest()
            raise

    def rest(self) -> None:
        self._runtime.set_events(self._executable, self._nodes, self._resting)
