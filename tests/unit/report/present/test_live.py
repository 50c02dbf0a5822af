import pytest

from tests.support.building import Builder, slow
from torch_otel.report.present.live import View
from torch_otel.report.sources.attempts import Loaded


def view(job):
    return View(Loaded(job.analysis().run))


@pytest.mark.parametrize("size", [4, 1024])
def test_it_fits_80_by_24_in_ascii_and_marks_the_straggler(size):
    shown = view(Builder(size, per_host=8).train(8, slow(size - 1, data=0.1), items=2))
    lines = [line.plain for line in shown.screen(0, 80)]
    assert len(lines) <= 23
    assert all(len(line) <= 80 and line.isascii() for line in lines)
    assert f"5.00 steps/s (200 ms), {size * 10:,} samples/s" in lines[1]
    assert lines[-1].endswith("..S")


def test_the_map_tells_the_culprit_from_those_that_wait_for_it():
    job = Builder(4).train(5, members=[0, 1, 2])
    job.stall(0, {"0": 6}, ("0", 6), members={"0": "0-2"}).stall(1, {"0": 5}, members={"0": "0-2"})
    job.stall(2, {"0": 6}, ("0", 6), members={"0": "0-2"})
    assert view(job).states == ["w", "X", "w", "?"]


def test_the_rate_and_the_map_are_of_the_present_and_the_verdict_of_the_whole_run():
    job = Builder(2).train(700, slow(1, lambda step: step < 150, data=0.1))
    assert job.verdicts() == [("straggler", [1], "data")]
    shown = view(job)
    assert (shown.states, shown.step_seconds) == ([".", "."], pytest.approx(0.1))
    assert shown.status(0) == "step 700, 10.00 steps/s (100 ms)"
    assert "it loses 100 ms a step from step 1 to step 149," in shown.line(0)


def test_a_silent_job_has_no_rate_and_is_not_said_to_run():
    run = Builder(2).train(20).analysis().run
    for rank in run.ranks.values():
        rank.exit = None
    shown = View(Loaded(run))
    assert shown.status(30) == "step 20, no news for 30 seconds"
    assert shown.line(30) == shown.line(32)
    assert "| no data: ranks 0, 1 |" in shown.line(30)
    assert shown.line(30).endswith("or was killed.")
