"""`runs` and `report --fail-on`, on stored runs."""

import json

import pytest

from tests.support import long_runs
from tests.support.launching import in_process
from tests.support.long_runs import jitter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for run, who, seconds in (
        ("healthy", 0, 0),
        ("slow", 1, 0.05),
        ("slower", 1, 0.2),
        ("other", 0, 0.1),
        ("starved", slice(None), 0.3),
    ):
        long_runs.write(folder, jitter(30, 2, (who, slice(None), seconds)), run=run, trace_first=2)
    return folder


def test_runs_are_listed_by_waste_and_hosts_by_faults(folder):
    found = json.loads(in_process("runs", "--json", folder).stdout)
    assert [run["run_id"] for run in found["runs"]] == [
        "starved",
        "slower",
        "other",
        "slow",
        "healthy",
    ]
    worst = found["runs"][0]
    assert (worst["state"], worst["job"]["service"]) == ("ended", "train")
    assert worst["wasted_rank_seconds"] == pytest.approx(2 * 30 * 0.305, rel=0.05)
    assert [(h["host"], h["findings"], h["runs"]) for h in found["hosts"]] == [
        ("node1", 2, 2),
        ("node0", 1, 1),
    ]
    assert json.loads(in_process("runs", "--json", *folder.iterdir(), folder).stdout) == found


def test_a_run_that_cannot_be_read_is_told_of_and_hides_no_other(folder, tmp_path):
    (tmp_path / "rank0.host.1.traces.0000.jsonl").write_text("nonsense\n" * 2)
    result = in_process("runs", folder, tmp_path)
    assert (result.returncode, result.stdout.count("2 ranks")) == (0, 5)
    assert "left out" in result.stderr


@pytest.mark.parametrize(
    ("run", "kinds", "status"),
    [
        ("healthy", "any", 0),
        ("slow", "any", 1),
        ("slow", "hang,bottleneck", 0),
        ("slow", "Hang, straggler", 1),
        ("starved", "bottleneck", 1),
        ("starved", "input", 1),
        ("starved", "stragler", 2),
    ],
)
def test_fail_on(folder, run, kinds, status):
    assert in_process("report", "--fail-on", kinds, folder / run).returncode == status
