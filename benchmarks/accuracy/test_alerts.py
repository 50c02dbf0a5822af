"""Live jobs, through the Collector and `serve`, to Prometheus's alerts."""

import signal
import socket
import time

import pytest

from tests.support.launching import JOBS, LAUNCHER, eventually, torchrun
from tests.support.stack import Stack


@pytest.fixture
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as started:
        started.start_jaeger()
        started.start_collector()
        started.start_serve()
        started.start_prometheus()
        yield started


@pytest.mark.parametrize("delay", [0, 0.1])
def test_only_a_straggler_fires_and_cancelling_the_job_resolves_it(stack, job, delay):
    words = "--fault", "forward", "--delay", delay, "--steps", 10_000, "--work", 0.02
    job.start(LAUNCHER, *torchrun(), JOBS / "faulty_job.py", *words, **stack.settings("grpc", "a"))
    eventually(lambda: stack.server.runs().get("a", {}).get("steps", 0) > 300)
    fired = [(each["alertname"], each["host_name"]) for each, _ in stack.query("ALERTS")]
    assert fired == [("TorchJobSlow", socket.gethostname())] * bool(delay)
    job.signal(signal.SIGTERM).wait(succeeds=False)
    time.sleep(25)
    assert (stack.query("ALERTS"), stack.server.runs()["a"]["state"]) == ([], "stopped")
