"""Side threads and one rank's own optimizers."""

import pytest

from tests.support import cases
from tests.support.launching import report, verdicts


@pytest.mark.parametrize("work", cases.BACKGROUND)
def test_it_makes_no_straggler(run_of, work):
    summary = report(run_of(f"beside_{work}").out)
    assert (summary["findings"], summary["steps"]) == ([], 20)


@pytest.mark.parametrize("name", ["slow_beside_threads", "slow_beside_a_skip"])
def test_it_hides_no_straggler(run_of, name):
    summary = report(run_of(name).out)
    (finding,) = summary["findings"]
    assert (finding["ranks"], summary["steps"]) == ([1], 20)
    assert finding["seconds_per_step"] == pytest.approx(0.04, rel=0.25)


def test_a_heartbeat_hides_no_hang(run_of):
    assert verdicts(run_of("hang_beside_heartbeat").out) == [("hang", [1], "not_arrived")]


def test_a_lone_process_never_waits_and_its_throughput_is_over_the_whole_run(run_of):
    run = run_of("lone_process")
    summary = report(run.out)
    phases = summary["ranks"][0]["phases"]
    assert (phases["waiting"], phases["checkpoint"] >= 0.3 / 99) == (0, True)
    (truth,) = run.results("samples_per_second")
    assert summary["throughput"]["samples"]["per_second"] == pytest.approx(truth, rel=0.1)
