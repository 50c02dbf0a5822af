"""Reads the simulated GPU's NVML through the real binding, and tells what it saw."""

import os
import threading

import pynvml as nvml
import torch
from scenarios import tell


def error_of(call, *arguments):
    try:
        call(*arguments)
    except nvml.NVMLError as error:
        return nvml.nvmlErrorString(error.value)
    return None


def hangs(call, *arguments):
    thread = threading.Thread(target=call, args=arguments, daemon=True)
    thread.start()
    thread.join(0.5)
    return thread.is_alive()


def readings(handle):
    utilization = nvml.nvmlDeviceGetUtilizationRates(handle)
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    itemized = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
    return {
        "index": nvml.nvmlDeviceGetIndex(handle),
        "uuid": nvml.nvmlDeviceGetUUID(handle),
        "name": nvml.nvmlDeviceGetName(handle),
        "utilization": [utilization.gpu, utilization.memory],
        "clock": nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
        "max_clock": nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM),
        "reasons": nvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
        "throttle_reasons": nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        "temperature": nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
        "temperature_v1": nvml.nvmlDeviceGetTemperatureV(handle, nvml.NVML_TEMPERATURE_GPU),
        "power": nvml.nvmlDeviceGetPowerUsage(handle),
        "power_limit": nvml.nvmlDeviceGetEnforcedPowerLimit(handle),
        "memory": [memory.total, memory.free, memory.used],
        "memory_v2": [itemized.total, itemized.free, itemized.reserved + itemized.used],
        "ecc": corrected_errors(handle),
    }


def corrected_errors(handle):
    kind = nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
    return nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC)


def under(fault, check, *arguments):
    os.environ["SIMULATED_GPU_NVML"] = fault
    tell(fault, check(*arguments))
    del os.environ["SIMULATED_GPU_NVML"]


under("fail-init", error_of, nvml.nvmlInit)
nvml.nvmlInit()
nvml.nvmlInit()
nvml.nvmlShutdown()
shutdowns = [error_of(nvml.nvmlDeviceGetCount)]
nvml.nvmlShutdown()
tell("shutdowns", [*shutdowns, error_of(nvml.nvmlDeviceGetCount)])

# Torch falls back on CUDA where NVML fails, so ask its NVML path by name too.
tell("counts", [torch.cuda._device_count_nvml(), torch.cuda.device_count()])
tell("initialized", torch.cuda.is_initialized())

nvml.nvmlInit()
count = nvml.nvmlDeviceGetCount()
uuids = [str(torch.cuda.get_device_properties(device).uuid) for device in range(count)]
handles = [nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in uuids]
tell("uuids", uuids)
tell("devices", [readings(handle) for handle in handles])
tell("by index", [readings(nvml.nvmlDeviceGetHandleByIndex(index)) for index in range(count)])
tell(
    "errors",
    [
        error_of(nvml.nvmlDeviceGetHandleByUUID, uuids[0]),
        error_of(nvml.nvmlDeviceGetHandleByIndex, count),
        error_of(nvml.nvmlDeviceGetClockInfo, handles[0], nvml.NVML_CLOCK_COUNT),
    ],
)
under("no-ecc", error_of, corrected_errors, handles[0])
under("hang", hangs, nvml.nvmlDeviceGetPowerUsage, handles[0])
under("hang-init", hangs, nvml.nvmlInit)
