"""Hangs on a device, with torch's flight recorder off."""

import pytest

from tests.support import gpu
from tests.support.launching import eventually, report

STALL = {"stall_timeout": 1.5, "TORCH_FR_BUFFER_SIZE": 0, "TORCH_NCCL_TRACE_BUFFER_SIZE": 0}


def hang(job, step, *words, ranks=2, **settings):
    job.ranks(*words, ranks=ranks, **gpu.for_ranks(ranks), **STALL, **settings)

    def all_stalled():
        assert all(process.poll() is None for process in job.processes), job.output
        return len({stall["rank"] for stall in job.read().named("stall", step=step)}) == ranks

    eventually(all_stalled, 90)
    assert "fault in" not in job.output
    (finding,) = (each for each in report(job.out)["findings"] if each["kind"] != "straggler")
    return finding


def parallel(layout, fault, *more):
    return "parallel_job.py", "--device", "cuda", "--layout", layout, "--fault", fault, *more


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_a_stuck_gpu_is_named_though_its_host_has_issued_everything(job, layout, backend):
    finding = hang(
        job, 8, *parallel(layout, "stuck-device", "--backend", backend, "--sync-every", 10)
    )
    assert (finding["kind"], finding["ranks"], finding["pattern"]) == ("hang", [1], "stuck_device")
    assert finding["step"] == 8
    assert "network" not in finding["advice"]


@pytest.mark.parametrize("layout", ["tp", "fsdp1"])
def test_a_stuck_host_is_not_a_stuck_gpu(job, layout):
    finding = hang(job, 8, *parallel(layout, "stuck-host"))
    assert (finding["ranks"], finding["cause"], finding["pattern"]) == ([1], "not_arrived", None)
    assert "time.sleep(3600)" in finding["stacks"]["1"]


@gpu.only_simulated
def test_ranks_that_only_wait_in_turn_are_not_blamed(job):
    finding = hang(job, 8, *parallel("tp-fsdp", "stuck-device", "--rank", 2), ranks=4)
    assert (finding["ranks"], finding["pattern"]) == ([2], "stuck_device")


def test_transfers_and_collectives_do_not_share_a_counter(job):
    finding = hang(job, 6, "gpu_faults_job.py", "transfers_then_stuck")
    assert (finding["ranks"], finding["pattern"]) == ([1], "stuck_device")


def test_a_stall_carries_the_autograd_threads_stack(job):
    finding = hang(job, 5, "gpu_faults_job.py", "stuck_in_backward")
    assert (finding["ranks"], finding["pattern"]) == ([1], None)
    assert finding["stacks"]["1"].rstrip().endswith("# on autograd's thread")


def test_a_rank_that_never_replays_its_graph_is_named(job):
    finding = hang(job, 5, "gpu_faults_job.py", "graph_not_replayed")
    assert (finding["ranks"], finding["cause"]) == ([1], "not_arrived")


def test_inside_a_graph_nobody_is_blamed_and_nor_is_the_network(job):
    finding = hang(job, 0, "gpu_faults_job.py", "graph_stuck_inside")
    assert (finding["ranks"], finding["cause"], finding["pattern"]) == ([0, 1], "unknown", None)
    assert "CUDA graph" in finding["summary"]


@gpu.only_simulated
@pytest.mark.parametrize(
    ("fault", "pattern"), [("stuck-host", None), ("stuck-device", "stuck_device")]
)
def test_when_nccls_watchdog_aborts_the_waiters_the_rank_they_waited_for_is_named(
    job, fault, pattern
):
    """Its timeout is far shorter than our own stall timeout."""
    script, *words = parallel("ddp", fault, "--timeout", 8)
    job.launch(script, *words, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100, **gpu.simulated())
    summary = report(job.wait(succeeds=False).out)
    assert "SIGABRT" in job.output
    assert [(f["kind"], f["ranks"], f["pattern"]) for f in summary["findings"]] == [
        ("hang", [1], pattern)
    ]
    assert "Gloo" not in str(summary)
