"""The core's view of CUDA, ROCm or XPU. Nothing here makes a context or waits.

It uses the C classes under `Event` and `current_stream`, which cost a fraction of the Python ones
and pass by our own patches. Private: torch 2.8 to 2.16.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.cuda_runtime import CudaRuntime

from torch_otel.model.records import Memory

_MOST_STREAMS = 256
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error: (?!invalid (argument|resource)|.*captur)")
"""A bad handle, or a call during a capture, would be our own doing."""


class _TorchsRuntime:
    """For a device whose runtime we can't call ourselves. These calls keep the GIL."""

    def has_passed(self, event: Any) -> bool:
        return bool(event.query())

    is_idle = has_passed

    def seconds_between(self, passed: Any, other: Any) -> float | None:
        return float(passed.elapsed_time(other)) / 1000 if other.query() else None


class Accelerator:
    """One kind of device. Any thread may call it. A stream is known by its `stream_id`."""

    def __init__(self, kind: str) -> None:
        self._module = getattr(torch, kind)
        self._event = getattr(torch._C, f"_{kind.title()}EventBase")
        self._current_stream = getattr(torch._C, f"_{kind}_getCurrentStream")
        self.capturing: Callable[[], bool] = getattr(
            torch._C, f"_{kind}_isCurrentStreamCapturing", bool
        )
        self._streams: dict[tuple[int, int], Any] = {}
        self._runtime: CudaRuntime | _TorchsRuntime = _TorchsRuntime()
        if kind == "cuda":
            with contextlib.suppress(AttributeError):  # a build that links it statically
                self._runtime = CudaRuntime()
        self.has_passed = self._runtime.has_passed
        self.seconds_between = self._runtime.seconds_between

    def current(self) -> int | None:
        if not self._module.is_initialized():
            return None
        index: int = self._module.current_device()
        # Before `set_device`, every rank's current device is 0, where most have no context.
        return index if self.has_context(index) else None

    def has_context(self, index: int) -> bool:
        if not self._module.is_initialized():
            return False
        return self._module is not torch.cuda or bool(torch._C._cuda_hasPrimaryContext(index))

    def selected(self, index: int) -> Any:
        return self._module.device(index)

    def adopt(self, index: int) -> bool:
        if isinstance(self._runtime, CudaRuntime):
            self._runtime.set_device(index)
            return True
        return False

    def default_stream(self, index: int) -> int:
        return 0 if self._module is torch.cuda else self.current_stream(index)

    def current_stream(self, index: int) -> int:
        stream: int = self._current_stream(index)[0]
        return stream

    def is_busy(self, index: int, stream: int) -> bool:
        return not self._runtime.is_idle(self._stream(index, stream))

    def event(self) -> Any:
        return self._event(enable_timing=True)

    def record(self, event: Any, index: int, stream: int) -> None:
        event.record(self._streams.get((index, stream)) or self._stream(index, stream))

    def make(self, event: Any, index: int, stream: int) -> None:
        if not event.cuda_event:
            self.record(event, index, stream)

    def memory(self, index: int) -> Memory:
        statistics = self._module.memory_stats_as_nested_dict(index)
        allocated, reserved = (
            statistics[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved")
        )
        capacity = self._module.get_device_properties(index).total_memory
        usage = {
            "device_allocated": allocated["current"],
            "device_reserved": reserved["current"],
            "device_peak": allocated["peak"],
        }
        return Memory(usage, {"device_reserved": capacity})

    def _stream(self, index: int, stream: int) -> Any:
        """This only names a stream that exists."""
        if len(self._streams) >= _MOST_STREAMS:
            self._streams.clear()
        device_type = self._current_stream(index)[2]
        named = self._module.Stream(stream_id=stream, device_index=index, device_type=device_type)
        return self._streams.setdefault((index, stream), named)


def find() -> Accelerator | None:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type not in ("cuda", "xpu"):
        return None
    return Accelerator(built_for.type)


def is_device_error(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and _DEVICE_ERROR.match(str(error)) is not None
