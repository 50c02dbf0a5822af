"""The core's view of CUDA, ROCm or XPU. Nothing here makes a context or waits.

It uses the C classes under `Event` and `current_stream`, which cost a fraction of the Python ones
and pass by our own patches. Private: torch 2.8 to 2.16.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torch_otel.model.records import Memory

if TYPE_CHECKING:
    from torch_otel.probe import Event

_MOST_STREAMS = 256


class Accelerator:
    """One kind of device. Any thread may call it. A stream is known by its `stream_id`."""

    def __init__(self, kind: str) -> None:
        self._module = getattr(torch, kind)
        self._event = getattr(torch._C, f"_{kind.title()}EventBase")
        self._current_stream = getattr(torch._C, f"_{kind}_getCurrentStream")
        self._is_capturing = getattr(self._module, "is_current_stream_capturing", bool)
        self._streams: dict[tuple[int, int], Any] = {}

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

    def capturing(self) -> bool:
        return bool(self._is_capturing())

    def default_stream(self, index: int) -> int:
        return 0 if self._module is torch.cuda else self.current_stream(index)

    def current_stream(self, index: int) -> int:
        stream: int = self._current_stream(index)[0]
        return stream

    def is_busy(self, index: int, stream: int) -> bool:
        return not self._stream(index, stream).query()

    def event(self) -> Event:
        event: Event = self._event(enable_timing=True)
        return event

    def record(self, event: Any, index: int, stream: int) -> None:
        event.record(self._streams.get((index, stream)) or self._stream(index, stream))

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
