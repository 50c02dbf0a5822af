"""Waste that one line removes, the lines inside compute, and profiles, on recorded runs."""

import json
import re

import pytest

from tests.support.cases import ONE_LINE
from tests.support.launching import in_process, report
from torch_otel import load_report


@pytest.fixture
def judged(run_of):
    def get(name):
        run = run_of("gpu_one_line" if name.startswith(("reads", "launches")) else "one_line")
        return report(run.out / name), run

    return get


def gain(run, name):
    """By the job's own stopwatch."""
    return 1 - run.results(f"{name}:fixed")[0] / run.results(name)[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("anomaly_mode", "debug_setting"),
        ("profiler_left_on", "debug_setting"),
        ("buffers", "buffer_broadcast"),
        ("resuming", "startup"),
        ("reads_back", "host_sync"),
    ],
)
def test_it_is_named_with_its_line(judged, name, cause):
    summary, _ = judged(name)
    (found,) = summary["bottlenecks"]
    assert (found["cause"], summary["findings"]) == (cause, [])
    assert summary["verdict"].endswith(found["summary"])
    assert found["where"]["function"] in (name, "__iter__", "loss_of")
    assert found["where"]["code"].endswith("# the line")


@pytest.mark.parametrize("name", [*ONE_LINE, "reads_back"])
def test_the_fixed_twin_is_clear(judged, name):
    summary, _ = judged(f"{name}_fixed")
    assert summary["bottlenecks"] == summary["findings"] == summary["correctness"] == []


@pytest.mark.parametrize("name", ["buffers", "resuming", "reads_back"])
def test_the_price_is_what_the_fix_wins(judged, name):
    summary, run = judged(name)
    assert summary["bottlenecks"][0]["share"] == pytest.approx(gain(run, name), abs=0.12)


def test_the_price_of_anomaly_mode_is_only_the_part_that_was_seen(judged):
    summary, run = judged("anomaly_mode")
    assert 0 < summary["bottlenecks"][0]["share"] < gain(run, "anomaly_mode") + 0.12


def test_a_price_that_cannot_be_measured_is_null(judged, run_of):
    for summary, switch in (
        (judged("launches_block")[0], "CUDA_LAUNCH_BLOCKING=1"),
        (report(run_of("debug_detail").out), "TORCH_DISTRIBUTED_DEBUG=DETAIL"),
    ):
        (found,) = (each for each in summary["bottlenecks"] if each["cause"] == "debug_setting")
        assert found["share"] is None
        assert switch in found["summary"]
        assert "can't be measured" in found["summary"]


def test_a_profiler_whose_schedule_repeats_for_ever_is_left_on(judged):
    assert "debug_setting" in [
        each["cause"] for each in judged("profiler_repeats")[0]["bottlenecks"]
    ]


def test_skipped_batches_are_no_wait_for_data(judged):
    budget = judged("resuming")[0]["budget"]
    assert budget["parts"]["data"] < 0.15 * budget["wall"]


@pytest.mark.parametrize("name", ["slow_loader", "slow_worker"])
def test_the_loaders_time_is_divided(judged, name):
    (found,) = judged(name)[0]["bottlenecks"]
    told = re.findall(r"(\d+)% of the loader's time goes to (\w+), mainly in (\w+)", str(found))
    assert [each[1:] for each in told[:2]] == [("reading", "read_clip"), ("collating", "collate")]
    assert int(told[0][0]) == pytest.approx(60, abs=20)


def test_a_loss_in_a_python_loop_shows_inside_compute(judged):
    summary, run = judged("loss_in_a_loop")
    shares = {each["where"]["function"]: each["share"] for each in summary["compute"][::-1]}
    assert shares["pairwise_loss"] > 0.1
    assert "pairwise_loss" in str(load_report(run.out / "loss_in_a_loop"))


def test_a_line_gets_no_time_for_waiting_for_earlier_kernels(judged):
    lines = [
        each["where"]["code"] for each in judged("reads_back")[0]["compute"] if each["share"] > 0.1
    ]
    assert lines == ["time.sleep(0.002)"]


def test_a_stragglers_evidence_is_what_its_profile_has_beyond_its_peers(run_of):
    summary = report(run_of("profiled_heavy").out)
    first = summary["profile"]["differences"][0]
    assert (first["rank"], first["name"], first["module"]) == (1, "aten::sort", "ranker")
    (finding,) = summary["findings"]
    assert any("aten::sort of ranker" in line for line in finding["evidence"])
    assert "aten::sort" in load_report(run_of("profiled_heavy").out).to_html()


def test_a_profile_of_even_ranks_changes_no_verdict(run_of):
    summary = report(run_of("profiled_even").out)
    assert summary["profile"]["differences"] == summary["findings"] == []
    assert summary["verdict"].startswith("No rank is at fault")


def test_compare_names_the_operator_that_changed(run_of):
    both = (run_of(f"profiled_{name}").out for name in ("even", "heavy"))
    assert (
        json.loads(in_process("compare", "--json", *both).stdout)["operators"][0]["name"]
        == "aten::sort"
    )
