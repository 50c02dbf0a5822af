"""The device clock's view of CUDA, ROCm or XPU. Nothing here makes a context or waits."""

from __future__ import annotations

from typing import Any

import torch

from torch_otel.capture.device import Event
from torch_otel.capture.memory import Reading


class Accelerator:
    def __init__(self, module: Any) -> None:
        self._module = module

    def current(self) -> int | None:
        if not self._module.is_initialized():
            return None
        index: int = self._module.current_device()
        # Before `set_device`, every rank's current device is 0, where most have no context.
        if self._module is torch.cuda and not torch._C._cuda_hasPrimaryContext(index):
            return None
        return index

    def capturing(self) -> bool:
        is_capturing = getattr(self._module, "is_current_stream_capturing", None)
        return bool(is_capturing and is_capturing())

    def event(self) -> Event:
        event: Event = self._module.Event(enable_timing=True)
        return event

    def memory(self) -> Reading:
        statistics = self._module.memory_stats_as_nested_dict()
        allocated, reserved = (
            statistics[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved")
        )
        capacity = self._module.get_device_properties(self._module.current_device()).total_memory
        usage = {
            "device_allocated": allocated["current"],
            "device_reserved": reserved["current"],
            "device_peak": allocated["peak"],
        }
        return Reading(usage, {"device_reserved": capacity})


def find() -> Accelerator | None:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type not in ("cuda", "xpu"):
        return None
    return Accelerator(getattr(torch, built_for.type))
