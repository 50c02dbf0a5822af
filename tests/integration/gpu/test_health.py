"""The real nvidia-ml-py, over the simulator's NVML."""

import pytest

from tests.support import gpu
from tests.support.launching import Job

SLOW = ["parallel_job.py", "--device", "cuda", "--fault", "slow", "--steps", 12]


def health(telemetry):
    return {point.name for point in telemetry.points if point.name.startswith("hw.")}


@pytest.fixture(scope="module")
def throttled(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("throttled"))
    return job.ranks(*SLOW, SIMULATED_GPU_THROTTLED=1, **gpu.for_ranks()).wait()


def test_a_rank_reports_its_gpu_by_uuid(throttled):
    for rank in (0, 1):
        (point,) = throttled.telemetry.metric("hw.temperature", rank=rank)
        assert point.attributes["hw.id"].startswith("GPU-")
        assert 10 < point.value < 110


@gpu.only_simulated
@pytest.mark.parametrize(
    ("name", "labels", "values"),
    [
        ("hw.gpu.utilization", {}, [0.9, 0.91]),
        ("hw.gpu.speed", {"clock": "sm"}, [1980e6, 985e6]),
        ("hw.gpu.speed.limit", {"clock": "memory"}, [2600e6, 2600e6]),
        ("hw.gpu.throttled", {"reason": "temperature"}, [0, 1]),
        ("hw.gpu.throttled", {"reason": "power_cap"}, [0, 0]),
        ("hw.status", {"state": "degraded"}, [0, 1]),
        ("hw.temperature", {}, [60, 91]),
        ("hw.power", {}, [400, 410]),
        ("hw.gpu.memory.usage", {}, [10.5 * 2**30, 11.5 * 2**30]),
        ("hw.gpu.memory.limit", {}, [80 * 2**30] * 2),
        ("hw.errors", {"type": "corrected"}, [10, 11]),
    ],
)
def test_each_reading_is_of_the_ranks_own_device(throttled, name, labels, values):
    points = [throttled.telemetry.metric(name, rank=rank, **labels) for rank in (0, 1)]
    assert [[point.value for point in each] for each in points] == [[value] for value in values]


@gpu.only_simulated
def test_a_ranks_exit_says_how_often_its_gpu_was_throttled(throttled):
    ends = (throttled.telemetry.one("rank.exit", rank=rank) for rank in (0, 1))
    assert [end.get("run.throttled.temperature") for end in ends] == [None, 1]


@gpu.only_simulated
@pytest.mark.parametrize("fault", ["hang", "fail-init", "no-ecc", "not-installed"])
def test_a_missing_or_hanging_nvml_costs_nothing_else(job, throttled, fault):
    variables = gpu.simulated() | {"SIMULATED_GPU_NVML": fault}
    if fault == "not-installed":
        (job.folder / "pynvml.py").write_text("raise ModuleNotFoundError(name='pynvml')")
        variables["PYTHONPATH"] += f":{job.folder}"
    assert len(job.ranks(*SLOW, **variables).wait().telemetry.steps(1)) == 12
    assert len(job.telemetry.named("rank.exit")) == 2
    expected = health(throttled.telemetry) - {"hw.errors"} if fault == "no-ecc" else set()
    assert health(job.telemetry) == expected
