"""Asks CUDA or ROCm about events and streams, with the GIL released.

`torch.cuda.Event.query` keeps the GIL, and the driver can block in there while another thread holds
its lock. Every Python thread would freeze with it, our watchdog too. A ctypes call lets them run.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

import torch

_NOT_READY = 600
_EVENT_RECORD_NODE = 7
_DEVICE_TO_HOST, _FOR_EVERY_DEVICE = 2, 1


class CudaRuntime:
    """The runtime library that torch has loaded. Raises `AttributeError` if it can't be found."""

    def __init__(self) -> None:
        prefix, self._name = ("hip", "HIP") if torch.version.hip else ("cuda", "CUDA")
        # The order in which torch's own calls are resolved: the process, then its own libraries.
        everything = ctypes.CDLL(None)
        is_global = hasattr(everything, f"{prefix}EventQuery")
        library = everything if is_global else ctypes.CDLL(torch._C.__file__)

        def function(name: str, *arguments: Any, result: Any = c_int) -> Any:
            return ctypes.CFUNCTYPE(result, *arguments)((prefix + name, library))

        self._query_event = function("EventQuery", c_void_p)
        self._query_stream = function("StreamQuery", c_void_p)
        self._elapsed_time = function("EventElapsedTime", c_void_p, c_void_p, c_void_p)
        self._milliseconds = c_float()
        self._milliseconds_at = ctypes.addressof(self._milliseconds)
        self._copy = function("MemcpyAsync", c_void_p, c_void_p, c_size_t, c_int, c_void_p)
        self._function = function
        self._set_device = function("SetDevice", c_int)
        self._clear_error = function("GetLastError")
        self._describe = function("GetErrorString", c_int, result=c_char_p)

    def has_passed(self, event: Any) -> bool:
        return self._is_done(self._query_event(event.cuda_event))

    def is_idle(self, stream: Any) -> bool:
        return self._is_done(self._query_stream(stream.cuda_stream))

    def seconds_between(self, passed: Any, other: Any) -> float | None:
        """One thread at a time. The driver's answer says whether it is ready, so no query is needed."""
        status = self._elapsed_time(self._milliseconds_at, passed.cuda_event, other.cuda_event)
        return self._milliseconds.value / 1000 if not status or self._is_done(status) else None

    def set_device(self, index: int) -> None:
        self._check(self._set_device(index))

    def pinned(self, size: int) -> int:
        allocate = self._function("HostAlloc", POINTER(c_void_p), c_size_t, c_int)
        self._check(allocate(address := c_void_p(), size, _FOR_EVERY_DEVICE))
        return address.value or 0

    def copy_to_host(self, pinned: int, source: int, size: int, stream: int) -> None:
        self._check(self._copy(pinned, source, size, _DEVICE_TO_HOST, stream))

    def event_nodes(self, graph: int) -> dict[Any, Any]:
        """A graph's nodes that record an event, by that event."""
        nodes_of = self._function("GraphGetNodes", c_void_p, POINTER(c_void_p), POINTER(c_size_t))
        type_of = self._function("GraphNodeGetType", c_void_p, POINTER(c_int))
        event_of = self._function("GraphEventRecordNodeGetEvent", c_void_p, POINTER(c_void_p))
        count, kind, event, found = c_size_t(), c_int(), c_void_p(), {}
        self._check(nodes_of(graph, None, count))
        self._check(nodes_of(graph, nodes := (c_void_p * count.value)(), count))
        for node in nodes:
            self._check(type_of(node, kind))
            if kind.value == _EVENT_RECORD_NODE:
                self._check(event_of(node, event))
                found[event.value] = node
        return found

    def set_events(self, executable: int, nodes: Sequence[int], events: Sequence[Any]) -> None:
        """For its future launches. Those that are queued keep theirs."""
        set_event = self._function("GraphExecEventRecordNodeSetEvent", c_void_p, c_void_p, c_void_p)
        for node, event in zip(nodes, events, strict=True):
            self._check(set_event(executable, node, event.cuda_event))

    def _is_done(self, status: int) -> bool:
        if status == _NOT_READY:
            self._clear_error()  # or torch would take it for the outcome of its next launch
            return False
        self._check(status)
        return True

    def _check(self, status: int) -> None:
        if status:
            self._clear_error()  # one that has broken the context stays, and the job will meet it
            raise RuntimeError(f"{self._name} error: {self._describe(status).decode()}")
