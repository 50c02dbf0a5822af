"""Slow jobs on a device. `--fault slow` costs rank 1 exactly 48 ms a step."""

import pytest

from tests.support import cases, gpu
from tests.support.launching import report

LATE, STRETCH = 0.04, 3


def assert_rank_1_loses_48_ms(summary, devices=True):
    (finding,) = summary["findings"]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [1])
    if not devices or gpu.has_a_device_each():
        assert finding["cause"] == "backward"
        assert finding["seconds_per_step"] == pytest.approx(0.048, rel=0.2)


def test_a_slow_last_stage_has_no_peer_and_is_named_as_a_heavy_one(run_of, backend):
    summary = report(run_of(f"{backend}_heavy_stage").out)
    assert summary["findings"] == []
    if gpu.has_a_device_each():
        assert [(each["cause"], each["ranks"]) for each in summary["bottlenecks"]] == [
            ("stage_imbalance", [1])
        ]


@pytest.mark.parametrize("layout", cases.GPU_LAYOUTS[:-1])
def test_the_slow_rank_is_named_with_the_host_ten_steps_ahead(run_of, layout, backend):
    assert_rank_1_loses_48_ms(report(run_of(f"{backend}_slow_{layout}").out))


@pytest.mark.parametrize("layout", cases.GPU_LAYOUTS)
def test_a_healthy_job_has_no_finding(run_of, layout, backend):
    summary = report(run_of(f"{backend}_healthy_{layout}").out)
    assert summary["findings"] == []
    # A slow link is a bottleneck.
    assert summary["bottlenecks"] or summary["verdict"].startswith("No rank is at fault:")
    assert not any("count waiting as compute" in note for note in summary["notes"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_same_job_gets_the_same_verdict_on_either_device(run_of, device):
    assert_rank_1_loses_48_ms(report(run_of(f"under_run_{device}").out), devices=False)


@gpu.only_simulated
def test_a_stragglers_evidence_says_that_its_gpu_was_throttled(run_of):
    (finding,) = report(run_of("gpu_throttled").out)["findings"]
    line = "Its GPU was throttled (temperature) in 100% of readings, and a typical peer's in 0%."
    assert line in finding["evidence"]


@gpu.only_simulated
def test_without_nvml_it_is_named_all_the_same(run_of):
    (finding,) = report(run_of("gpu_without_nvml").out)["findings"]
    assert (finding["ranks"], "throttled" in str(finding)) == ([1], False)


def test_a_slow_host_is_named_and_one_that_waits_for_the_gpu_is_not(run_of):
    folder = run_of("gpu_host_bound").out
    bound, waiting, copying = (
        report(folder / case)["bottlenecks"]
        for case in ("many_kernels", "reads_back", "copies_back")
    )
    assert bound[0]["cause"] == "host_bound"
    assert bound[0]["where"]["function"] == "issue_kernels"
    assert "host_bound" not in [each["cause"] for each in waiting + copying]


@pytest.fixture
def scenario(run_of, backend):
    return lambda name: report(run_of(f"{backend}_scenarios").out / name)


def test_the_time_that_a_device_idles_for_the_host_is_shown(scenario):
    assert scenario("slow_loader")["ranks"][0]["device_idle"] > LATE * STRETCH / 2


@pytest.mark.parametrize("name", ["timing_off", "graph_that_the_job_keeps"])
def test_where_waiting_cannot_be_told_from_work_there_is_no_all_clear(scenario, name):
    summary = scenario(name)
    assert summary["findings"] == []
    assert "can't be ruled out" in summary["verdict"]
    assert ("CUDA graph" in summary["verdict"]) == ("graph" in name)


@pytest.mark.parametrize("name", ["graph_of_a_step", "graph_on_one_rank"])
def test_healthy_ranks_that_replay_their_collectives_are_cleared(scenario, name):
    summary = scenario(name)
    assert summary["findings"] == []
    assert "can't be ruled out" not in summary["verdict"]


@pytest.mark.parametrize("name", ["graph_of_compute", "graph_synchronous", "graph_side_stream"])
def test_a_straggler_is_found_whether_or_not_its_graph_holds_the_collective(scenario, name):
    if not gpu.has_a_device_each():
        pytest.skip("two ranks take turns on one GPU")
    (finding,) = scenario(name)["findings"]
    assert (finding["ranks"], finding["cause"]) == ([1], "graph")
    assert finding["seconds_per_step"] == pytest.approx(LATE, rel=0.15)


def test_a_stream_that_stalled_and_went_on_is_not_hung(scenario):
    assert scenario("stalled_stream")["findings"] == []
