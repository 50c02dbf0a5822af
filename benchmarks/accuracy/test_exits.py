"""Exit is delayed by about 5 s at most. `-s` prints each delay."""

import sys
import time

import pytest

from tests.support.launching import JOBS, LAUNCHER, TORCH_OTEL, Job, eventually
from tests.support.stack import sick_collector

STARTS = {"instrument": [], "launcher": [LAUNCHER], "run": [TORCH_OTEL, "run", "--"]}


def seconds_to_exit(job):
    job.wait(succeeds=False)
    return time.time() - job.results("ended")[0]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Python takes a while to unload torch."""
    with Job(tmp_path_factory.mktemp("bare")) as job:
        return seconds_to_exit(job.start(sys.executable, JOBS / "sick_disk_job.py", "none"))


@pytest.mark.parametrize("fault", ["hung", "sources"])
def test_with_a_hung_disk(job, bare, fault):
    job.ranks("sick_disk_job.py", fault, ranks=1, forked=False)
    print(f"\n{(delay := seconds_to_exit(job) - bare):.1f} s")
    assert delay < 5.5


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize("kind", ["refusing", "silent", "slow"])
def test_with_a_sick_collector(job, bare, start, kind, protocol):
    with sick_collector(kind) as endpoint:
        otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        job.start(*STARTS[start], sys.executable, JOBS / "exporting_job.py", **otlp)
        eventually(lambda: "telemetry goes to" in job.output)
        time.sleep(2)
        (job.folder / "stop").touch()
        print(f"\n{(delay := seconds_to_exit(job) - bare):.1f} s")
    assert delay < 5.5
