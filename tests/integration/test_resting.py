"""What a real process says of itself when it is idle, suspended or waiting for its loader."""

import pytest

from tests.support.launching import report

pytestmark = pytest.mark.skipif("sys.platform != 'linux'")


def test_a_script_that_has_left_its_loop_is_idle_and_then_begins_a_segment(job):
    job.ranks("resting_job.py", "notebook", ranks=1, stall_timeout=1).wait()
    assert "idle" in [span.get("stall.reason") for span in job.telemetry.named("stall")]
    found = report(job.out)
    assert [each["first_step"] for each in found["segments"]] == [0, 5]
    assert found["budget"]["parts"]["paused"] >= 1


def test_a_server_between_requests_is_idle_on_every_rank(job):
    job.ranks("resting_job.py", "server", stall_timeout=1).wait()
    idle = [span for span in job.telemetry.named("stall") if span.get("stall.reason") == "idle"]
    assert {span["rank"] for span in idle} == {0, 1}


def test_a_suspended_process_records_a_pause(job):
    job.ranks("resting_job.py", "suspended", ranks=1).wait()
    assert max(job.telemetry.column("paused")) >= 1


def test_workers_and_prefetching_threads_say_how_busy_they_are(job):
    job.ranks("resting_job.py", "prefetchers", ranks=1).wait()
    loading = job.telemetry.column("loading")
    assert (len(loading), any(loading[:25]), any(loading[-10:])) == (80, True, True)
