import importlib.util

import pytest

from tests.support.launching import Job

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
    pytest.mark.parametrize("name", ["zero_0", "zero_1", "zero_2", "zero_3"]),
]


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("deepspeed"))
    return job.ranks("deepspeed_scenarios.py", launcher=False, DS_ACCELERATOR="cpu").wait()


def test_the_losses_are_those_of_a_bare_run(scenarios, name):
    assert scenarios.results(name) == scenarios.results(f"{name}.bare") != []


def test_a_step_is_one_update_with_all_its_batches(scenarios, name):
    telemetry = scenarios.read(name)
    telemetry.assert_whole()
    for rank in (0, 1):
        assert telemetry.step_values("step.number", rank) == [0, 1, 2]
        assert telemetry.step_values("step.items.samples", rank) == [8, 8, 8]
        phases = [span.name for span in telemetry.children(telemetry.steps(rank)[1])]
        assert phases == ["data", "forward", "backward"] * 2 + ["optimizer"]


def test_its_traffic_has_its_origin_and_role(scenarios, name):
    role = "data" if name == "zero_0" else "sharded_data"
    calls = scenarios.read(name).collectives(step=1)
    assert {(span["origin"], span["group_role"]) for span in calls} == {("deepspeed", role)}
