"""Readings of memory that are spread evenly over the run, however long it gets."""

from __future__ import annotations

from torch_otel.capture.system import memory
from torch_otel.model import names
from torch_otel.model.records import Attributes, Memory

_MOST_READINGS = 32
_KINDS = ("process", "device_allocated")


class MemoryTrend:
    """Only our thread uses it."""

    def __init__(self) -> None:
        self._readings: list[tuple[int, dict[str, int]]] = []
        self._every_s, self._due_at = 0.5, 0.0
        self._is_news = False

    def note(self, now: float, step: int, device: Memory | None) -> None:
        if now < self._due_at or step <= (self._readings[-1][0] if self._readings else 0):
            return
        if len(self._readings) >= _MOST_READINGS:
            self._readings, self._every_s = self._readings[::2], self._every_s * 2
        usage = memory.read(device).usage
        usage["process"] = usage.get("process", 0) - memory.mapped_files()
        self._readings.append((step, usage))
        self._due_at, self._is_news = now + self._every_s, True

    def attributes(self) -> Attributes:
        if not self._is_news:
            return {}
        self._is_news = False
        found = {names.RUN_MEMORY + "step": [step for step, _ in self._readings]}
        for kind in _KINDS:
            if any(sizes := [usage.get(kind, 0) for _, usage in self._readings]):
                found[names.RUN_MEMORY + kind] = sizes
        return found
