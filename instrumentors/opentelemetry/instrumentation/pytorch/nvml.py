"""The health of this rank's GPU, through `nvidia-ml-py` if that is installed.

NVML can block for as long as the driver is wedged, so only a thread that nothing waits for calls it.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_otel.model import names
from torch_otel.model.names import Metric
from torch_otel.probe import Probe, guarded, warn_once

_EVERY_S = 2.0
_FRESH_FOR_S = 30.0
_THROTTLE_REASONS = {
    "power_cap": 0x04,
    "hardware_slowdown": 0x08,
    "sync_boost": 0x10,
    "temperature": 0x20 | 0x40,
    "power_brake": 0x80,
}
"""NVML's bits for why the clocks are low. Its others mean that the GPU is idle, or was set so."""
_FAULTY = ("hardware_slowdown", "temperature", "power_brake")


def install(probe: Probe) -> None:
    if not torch.version.cuda or torch.version.hip:
        return
    stopped = threading.Event()

    def start(index: int) -> None:
        # NVML numbers devices its own way and ignores CUDA_VISIBLE_DEVICES.
        properties = torch.cuda.get_device_properties(index)
        health = Health(probe, index, f"GPU-{properties.uuid}", properties.name)
        threading.Thread(
            target=health.watch, args=(stopped,), name="torch-otel-nvml", daemon=True
        ).start()

    probe.on_undo(stopped.set)
    probe.on_undo(probe.process.when_device_is_known(start))
    probe.patches.applied.append("NVML")


class Health:
    """Reads one GPU on a thread of its own, until the job turns out to train on another."""

    def __init__(self, probe: Probe, index: int, uuid: str, model: str) -> None:
        self._probe, self._index, self._uuid = probe, index, uuid
        self._labels = {names.HW_ID: uuid, names.HW_NAME: model}
        self._readings = 0
        self._throttled: Counter[str] = Counter()

    @guarded
    def watch(self, stopped: threading.Event) -> None:
        try:
            nvml = self._nvml = importlib.import_module("pynvml")
        except ImportError:
            return
        try:
            nvml.nvmlInit()
            self._handle = self._find()
        except nvml.NVMLError as error:
            warn_once(f"NVML can't read {self._uuid} ({error}), so its health is left out")
            return
        while not stopped.is_set() and self._probe.process.device_index == self._index:
            for read in (self._load, self._clocks, self._throttling, self._heat, self._errors):
                read()
            stopped.wait(_EVERY_S)

    def _find(self) -> Any:
        """Torch's UUID doesn't say whether it is a slice's. A slice has its whole GPU's health."""
        nvml = self._nvml
        try:
            return nvml.nvmlDeviceGetHandleByUUID(self._uuid)
        except nvml.NVMLError_NotFound:
            part = nvml.nvmlDeviceGetHandleByUUID(self._uuid.replace("GPU-", "MIG-"))
            return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part)

    def _load(self) -> None:
        nvml = self._nvml
        if rates := self._ask(nvml.nvmlDeviceGetUtilizationRates):
            self._note(names.GPU_UTILIZATION, rates.gpu / 100, {names.HW_GPU_TASK: "general"})
        if memory := self._ask(nvml.nvmlDeviceGetMemoryInfo):
            self._note(names.GPU_MEMORY_USAGE, memory.used)
            self._note(names.GPU_MEMORY_LIMIT, memory.total)
            self._note(names.GPU_MEMORY_UTILIZATION, memory.used / memory.total)

    def _clocks(self) -> None:
        nvml = self._nvml
        for domain, clock in (("sm", nvml.NVML_CLOCK_SM), ("memory", nvml.NVML_CLOCK_MEM)):
            for metric, read in (
                (names.GPU_SPEED, nvml.nvmlDeviceGetClockInfo),
                (names.GPU_SPEED_LIMIT, nvml.nvmlDeviceGetMaxClockInfo),
            ):
                if (megahertz := self._ask(read, clock)) is not None:
                    self._note(metric, megahertz * 10**6, {names.GPU_CLOCK: domain})

    def _throttling(self) -> None:
        # Drivers before 535 know only the older name.
        spellings = (f"nvmlDeviceGetCurrentClocks{word}Reasons" for word in ("Event", "Throttle"))
        if (bits := self._ask_any(spellings)) is None:
            return
        active = [reason for reason, mask in _THROTTLE_REASONS.items() if bits & mask]
        for reason in _THROTTLE_REASONS:
            self._note(names.GPU_THROTTLED, reason in active, {names.GPU_THROTTLE_REASON: reason})
        degraded = any(reason in _FAULTY for reason in active)
        for state, holds in (("ok", not degraded), ("degraded", degraded)):
            self._note(names.HW_STATUS, holds, {names.HW_TYPE: "gpu", names.HW_STATE: state})
        self._readings += 1
        self._throttled.update(active)
        self._probe.process.add_run_notes(
            {names.RUN_THROTTLED + why: n / self._readings for why, n in self._throttled.items()}
        )

    def _heat(self) -> None:
        nvml = self._nvml
        # The first goes in CUDA 14, and older drivers lack the second.
        spellings = "nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"
        if (celsius := self._ask_any(spellings, nvml.NVML_TEMPERATURE_GPU)) is not None:
            self._note(names.HW_TEMPERATURE, celsius)
        if (milliwatts := self._ask(nvml.nvmlDeviceGetPowerUsage)) is not None:
            self._note(names.HW_POWER, milliwatts / 1000, {names.HW_TYPE: "gpu"})

    def _errors(self) -> None:
        nvml = self._nvml
        for kind, constant in (
            ("corrected", nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ("uncorrected", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        ):
            count = self._ask(nvml.nvmlDeviceGetTotalEccErrors, constant, nvml.NVML_VOLATILE_ECC)
            if count is not None:
                self._note(names.HW_ERRORS, count, {names.HW_TYPE: "gpu", names.ERROR_TYPE: kind})

    def _ask(self, read: Callable[..., Any], *arguments: object) -> Any:
        """None where this GPU or driver doesn't have the reading."""
        with contextlib.suppress(self._nvml.NVMLError):
            return read(self._handle, *arguments)
        return None

    def _ask_any(self, spellings: Iterable[str], *arguments: object) -> Any:
        reads = filter(None, (getattr(self._nvml, name, None) for name in spellings))
        answers = (self._ask(read, *arguments) for read in reads)
        return next((answer for answer in answers if answer is not None), None)

    def _note(self, metric: Metric, value: float, labels: dict[str, str] | None = None) -> None:
        self._probe.measure(metric, value, {**self._labels, **(labels or {})}, _FRESH_FOR_S)
