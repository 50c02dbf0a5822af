"""Each kind of parallelism, on both backends. `--fault slow` costs rank 1 exactly 48 ms a step."""

import sys

import pytest

from tests.support import gpu
from tests.support.launching import JOBS, TORCH_OTEL, Job, report, torchrun

LAYOUTS = ["ddp", "fsdp", "fsdp1", "tp", "pipeline"]
SLOW_LINK = {"SIMULATED_GPU_BYTES_PER_SECOND": 5e6}


def train(job, layout, backend, *more, **settings):
    words = ["--device", "cuda", "--layout", layout, "--backend", backend, "--steps", 14, *more]
    return job.ranks("parallel_job.py", *words, **gpu.for_ranks(), **settings).wait()


def assert_rank_1_loses_48_ms(summary, devices=True):
    (finding,) = summary["findings"]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [1])
    if not devices or gpu.has_a_device_each():
        assert finding["cause"] == "backward"
        # Other tests share the cores. `make bench-gpu` measures how close it gets on a quiet host.
        assert finding["seconds_per_step"] == pytest.approx(0.048, rel=0.5)
    return finding


def test_a_slow_last_stage_has_no_peer_and_is_named_as_a_heavy_one(job, backend):
    summary = report(
        train(job, "pipeline", backend, "--fault", "heavy-stage", "--sync-every", 10).out
    )
    assert summary["findings"] == []
    if gpu.has_a_device_each():
        assert [(each["cause"], each["ranks"]) for each in summary["bottlenecks"]] == [
            ("stage_imbalance", [1])
        ]


@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_the_slow_rank_is_named_with_the_host_ten_steps_ahead(job, layout, backend):
    # The device's clock is as far off as any crystal's could be.
    train(
        job, layout, backend, "--fault", "slow", "--sync-every", 10, SIMULATED_GPU_CLOCK_DRIFT=1e-4
    )
    assert_rank_1_loses_48_ms(report(job.out))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_healthy_job_has_no_finding_and_no_added_wait_stream_or_context(
    job, tmp_path, layout, backend
):
    # With the host ahead, its own delays on a busy machine can't make a rank late.
    ahead = "--sync-every", 10
    summary = report(train(job, layout, backend, *ahead, **SLOW_LINK).out)
    assert summary["findings"] == []
    assert summary["bottlenecks"] or summary["verdict"].startswith(
        "No rank is at fault:"
    )  # a slow link is one
    assert not any("count waiting as compute" in note for note in summary["notes"])
    if not gpu.ON_HARDWARE:
        bare = train(Job(tmp_path / "bare"), layout, backend, *ahead, launcher=False, **SLOW_LINK)
        ours, theirs = (
            [
                [told[n] for n in ("host_waits", "streams_used", "contexts")]
                for told in each.results("counters")
            ]
            for each in (job, bare)
        )
        assert ours == theirs != []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_run_command_names_the_rank_and_its_48_ms(job, device):
    variables = gpu.simulated() if device == "cuda" else {}
    words = [JOBS / "parallel_job.py", "--fault", "slow", "--device", device, "--steps", 14]
    job.start(TORCH_OTEL, "run", "--", *torchrun(), *words, **variables).wait()
    assert assert_rank_1_loses_48_ms(report(job.out), devices=False)["summary"] in job.output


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
    job.start(sys.executable, "-c", code, **gpu.for_ranks(1)).wait()
    assert job.telemetry.named("step")
