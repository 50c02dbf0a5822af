"""Each kind of parallelism, on both backends. `--fault slow` costs rank 1 exactly 48 ms a step."""

from statistics import median

import pytest

from tests.support import cases, gpu
from tests.support.launching import Job


@gpu.only_simulated
@pytest.mark.parametrize("layout", cases.GPU_LAYOUTS)
def test_a_layout_is_timed_on_the_device_with_no_added_wait_stream_or_context(
    job, tmp_path, layout, backend
):
    words = layout, backend, "--fault", "slow", *cases.AHEAD
    settings = {"SIMULATED_GPU_INSTANT_HOST": 1, **cases.DRIFT}
    with Job(tmp_path / "bare") as bare:
        cases.on_a_gpu(bare, *words, launcher=False, **settings)
    cases.on_a_gpu(job, *words, **settings)
    ours, theirs = (
        [
            [told[n] for n in ("host_waits", "streams_used", "contexts")]
            for told in each.results("counters")
        ]
        for each in (job, bare)
    )
    assert ours == theirs != []
    assert set(job.telemetry.step_values("step.timing")) == {"device"}

    def own_time(rank):
        lanes = job.telemetry.steps(rank)[3:]
        return median(lane.seconds - lane["step.communication.exposed.duration"] for lane in lanes)

    assert [own_time(0), own_time(1)] == pytest.approx([0.096, 0.144], abs=0.002)


@gpu.only_simulated
def test_the_device_is_taken_from_the_tensors(job, tmp_path):
    bare = Job(tmp_path / "bare")
    for each in (job, bare):
        each.ranks("gpu_faults_job.py", "no_set_device", launcher=each is job, **gpu.simulated())
        each.wait()
    assert [told["contexts"] for told in job.results("counters")] == [
        told["contexts"] for told in bare.results("counters")
    ]
    assert set(job.telemetry.step_values("step.timing", 1)) == {"device"}
    assert job.telemetry.steps(1)[1]["memory.usage.device_peak"] > 0


def test_a_cpu_job_gets_no_device_context(job):
    code = (
        "import torch, torch_otel; torch_otel.instrument()\n"
        "with torch_otel.step(): pass\n"
        "torch_otel.flush(); assert not torch.cuda.is_initialized()"
    )
    job.fork("-c", code, **gpu.for_ranks(1)).wait()
    assert job.telemetry.named("step")
