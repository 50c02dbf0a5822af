"""An all-clear goes only as far as the data."""

from tests.support.building import Builder
from torch_otel.model import names


def test_steps_that_never_arrived_are_told():
    job = Builder(2).train(30)
    gone = range(10, 20)
    job.spans = [each for each in job.spans if each.attributes.get(names.STEP_NUMBER) not in gone]
    summary = job.exit(0).exit(1).report()
    assert "Ranks 0, 1 lack 10 steps, between steps 10 and 19" in summary["verdict"]
    assert summary["coverage"] == {"steps": 20, "summarized": 0, "missing": [[10, 19]]}
    assert "lack" not in Builder(2).train(30).exit(0).exit(1).report()["verdict"]


def test_a_devices_error_is_the_jobs():
    job = Builder(2).train(10).span(names.DEVICE_ERROR, 1, {}, error="CUDA error: assert")
    assert (
        job.exit(0).exit(1).report()["verdict"].startswith("The GPU of rank 1 failed in the job's")
    )


def test_a_running_rank_may_be_a_little_behind_but_not_for_good():
    def missing(ahead):
        return Builder(2).train(30).train(ahead, members=[0]).report()["coverage"]["missing"]

    assert (missing(50), missing(500)) == ([], [[30, 529]])
