"""Times on a device that the host's own speed decides."""

from statistics import median

import pytest

from tests.integration.gpu.test_scenarios import LATE, STEPS, STRETCH, launch
from tests.support import gpu

PACED = "gloo_on_the_host", "slow_loader", "synchronous", "long_queue", "graph_of_a_step"


@pytest.fixture(scope="module")
def scenarios(backend, tmp_path_factory):
    if not gpu.has_a_device_each():
        pytest.skip("two ranks take turns on one GPU")
    return launch(tmp_path_factory.mktemp(backend), backend, "instrumented", *PACED)


def roughly(seconds):
    return pytest.approx(seconds * STRETCH, abs=0.45 * LATE * STRETCH)


def test_a_wait_on_the_host_counts_only_once_the_device_has_run_dry(scenarios):
    telemetry = scenarios.read("gloo_on_the_host")
    waits = [median(telemetry.column("waiting", rank)[1:]) for rank in (0, 1)]
    assert waits == [roughly(LATE), roughly(0)]
    assert set(telemetry.step_values("step.timing")) == {"device"}


def test_time_in_which_the_device_idles_for_the_host_is_measured(scenarios):
    starved, fed = scenarios.read("slow_loader"), scenarios.read("synchronous")
    assert median(starved.column("data", 0)) == roughly(LATE)
    assert median(starved.column("device_idle", 0)) == roughly(LATE)
    assert starved.total("pytorch.step.device.idle.time", rank=0) > (STEPS - 2) * LATE * STRETCH
    assert median(fed.column("device_idle", 0)) == pytest.approx(0, abs=0.008)


@pytest.mark.parametrize("name", ["long_queue", "graph_of_a_step"])
def test_a_device_that_works_through_its_queue_or_replays_has_not_stalled(scenarios, name):
    assert scenarios.read(name).named("stall") == []
