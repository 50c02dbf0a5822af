"""Hangs on a device, with torch's flight recorder off."""

import pytest

from tests.support import gpu
from tests.support.launching import report


@pytest.fixture
def hang(run_of):
    def finding_of(name):
        findings = report(run_of(name).out)["findings"]
        (finding,) = (each for each in findings if each["kind"] != "straggler")
        return finding

    return finding_of


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_a_stuck_gpu_is_named_though_its_host_has_issued_everything(hang, layout, backend):
    finding = hang(f"{backend}_stuck_device_{layout}")
    assert (finding["kind"], finding["ranks"], finding["pattern"]) == ("hang", [1], "stuck_device")
    assert finding["step"] == 8
    assert "network" not in finding["advice"]


@pytest.mark.parametrize("layout", ["tp", "fsdp1"])
def test_a_stuck_host_is_not_a_stuck_gpu(hang, layout):
    finding = hang(f"gpu_stuck_host_{layout}")
    assert (finding["ranks"], finding["cause"], finding["pattern"]) == ([1], "not_arrived", None)
    assert "time.sleep(3600)" in finding["stacks"]["1"]


@gpu.only_simulated
def test_ranks_that_only_wait_in_turn_are_not_blamed(hang):
    finding = hang("gpu_waits_in_turn")
    assert (finding["ranks"], finding["pattern"]) == ([2], "stuck_device")


def test_transfers_and_collectives_do_not_share_a_counter(hang):
    finding = hang("gpu_transfers_then_stuck")
    assert (finding["ranks"], finding["pattern"]) == ([1], "stuck_device")


def test_a_hang_in_backward_shows_the_autograd_threads_stack(hang):
    finding = hang("gpu_stuck_in_backward")
    assert (finding["ranks"], finding["pattern"]) == ([1], None)
    assert finding["stacks"]["1"].rstrip().endswith("# on autograd's thread")


def test_a_rank_that_never_replays_its_graph_is_named(hang):
    finding = hang("gpu_graph_not_replayed")
    assert (finding["ranks"], finding["cause"]) == ([1], "not_arrived")


def test_inside_a_graph_nobody_is_blamed_and_nor_is_the_network(hang):
    finding = hang("gpu_graph_stuck_inside")
    assert (finding["ranks"], finding["cause"], finding["pattern"]) == ([0, 1], "unknown", None)
    assert "CUDA graph" in finding["summary"]


@gpu.only_simulated
@pytest.mark.parametrize(
    ("fault", "pattern"), [("stuck-host", None), ("stuck-device", "stuck_device")]
)
def test_when_nccls_watchdog_aborts_the_waiters_the_rank_they_waited_for_is_named(
    run_of, fault, pattern
):
    summary = report(run_of(f"gpu_aborted_{fault}").out)
    assert [(f["kind"], f["ranks"], f["pattern"]) for f in summary["findings"]] == [
        ("hang", [1], pattern)
    ]
    assert "Gloo" not in str(summary)
