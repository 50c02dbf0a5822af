"""An all-clear goes only as far as the data."""

from tests.support.building import Builder
from torch_otel.model import names


def test_steps_that_never_arrived_are_told():
    job = Builder(2).train(30)
    gone = range(10, 20)
    job.spans = [each for each in job.spans if each.attributes.get(names.STEP_NUMBER) not in gone]
    summary = job.exit(0).exit(1).report()
    assert "lacks 10 steps, between steps 10 and 19" in summary["verdict"]
    assert "lacks" not in Builder(2).train(30).exit(0).exit(1).report()["verdict"]


def test_a_devices_error_is_the_jobs():
    job = Builder(2).train(10).span(names.DEVICE_ERROR, 1, {}, error="CUDA error: assert")
    assert (
        job.exit(0).exit(1).report()["verdict"].startswith("The GPU of rank 1 failed in the job's")
    )
