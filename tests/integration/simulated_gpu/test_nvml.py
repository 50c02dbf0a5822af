"""The simulator's NVML, through nvidia-ml-py and torch."""

import pynvml
import pytest

from tests.support import gpu
from tests.support.launching import JOBS, Job

THROTTLED = 1


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("nvml"))
    job.fork(JOBS / "nvml_scenarios.py", SIMULATED_GPU_THROTTLED=THROTTLED, **gpu.simulated())
    job.wait()
    return lambda key: job.results(key)[0]


def test_torch_counts_devices_through_nvml_without_initializing_cuda(seen):
    assert (seen("counts"), seen("initialized")) == ([gpu.DEVICES] * 2, False)


def test_a_uuid_finds_the_device_and_cudas_index_never_does(seen):
    devices = seen("devices")
    assert [device["uuid"] for device in devices] == [f"GPU-{uuid}" for uuid in seen("uuids")]
    assert seen("by index") == sorted(devices, key=lambda device: device["index"])
    assert [i for i, device in enumerate(devices) if device["index"] == i] == []


@pytest.mark.parametrize(
    "reading",
    ["uuid", "utilization", "clock", "temperature", "power", "power_limit", "memory", "ecc"],
)
def test_no_two_devices_read_alike(seen, reading):
    assert len({str(device[reading]) for device in seen("devices")}) == gpu.DEVICES


def test_readings_agree_with_each_other(seen):
    device = seen("devices")[2]
    total, free, used = device["memory"]
    assert total == free + used
    assert device["memory_v2"] == device["memory"]
    assert device["temperature_v1"] == device["temperature"]
    assert device["power"] < device["power_limit"]
    assert device["name"] == "Simulated GPU"


def test_only_the_throttled_device_is_hot_and_slow_and_says_why(seen):
    devices = seen("devices")
    thermal = pynvml.nvmlClocksEventReasonHwThermalSlowdown
    signs = [
        [
            bool(device["reasons"] & thermal),
            bool(device["throttle_reasons"]),
            device["clock"] < 0.9 * device["max_clock"],
            device["temperature"] >= 90,
        ]
        for device in devices
    ]
    assert signs == [[index == THROTTLED] * 4 for index in range(gpu.DEVICES)]


def test_it_stays_up_until_each_init_has_had_its_shutdown(seen):
    assert seen("shutdowns") == [None, "Uninitialized"]


def test_a_uuid_without_its_prefix_and_numbers_out_of_range_are_refused(seen):
    assert seen("errors") == ["Not Found", "Invalid Argument", "Invalid Argument"]


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("fail-init", "Driver Not Loaded"),
        ("no-ecc", "Not Supported"),
        ("hang", True),
        ("hang-init", True),
    ],
)
def test_each_fault_can_be_planted(seen, fault, outcome):
    assert seen(fault) == outcome
