import json

import pytest
from opentelemetry.instrumentation.pytorch import roles

from tests.support.launching import Job


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("roles"))
    return job.ranks("role_scenarios.py", ranks=4, launcher=False).wait()


def groups_of(span):
    groups = map(json.loads, span["run.groups"])
    return {(group["ranks"], group.get("role"), group.get("source")) for group in groups}


EXPECTED = {
    "names_only": {
        ("0,2", "data", "mesh"),
        ("0,1", "sharded_data", "mesh"),
        ("0-3", "data", "mesh"),
    },
    "from_group": {("0,1", "context", "mesh"), ("0-3", None, None)},
    "misleading_names": {("0,2", "sharded_data", "fsdp"), ("0,1", "tensor", "parallelize_module")},
    "hsdp": {("0,2", "data", "fsdp"), ("0,1", "sharded_data", "fsdp")},
    "experts": {("0,1", "expert", "parallelize_module")},
    "two_uses": {("0-3", None, None)},
    "instrumented_late": {("0-3", "data", "ddp"), ("0,1", "tensor", "mesh")},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_ranks_exit_lists_its_groups_and_their_roles(scenarios, name):
    assert groups_of(scenarios.read(name).one("rank.exit", rank=0)) == EXPECTED[name]


@pytest.mark.parametrize("name", ["misleading_names", "hsdp"])
def test_steps_list_them_too_and_the_losses_are_those_of_a_bare_run(scenarios, name):
    assert [groups_of(lane) for lane in scenarios.read(name).steps()] == [EXPECTED[name]] * 3
    assert scenarios.results(name) == scenarios.results(f"{name}.bare") != []


def test_spans_have_the_role_and_metrics_keep_the_dimensions_name(scenarios):
    telemetry = scenarios.read("misleading_names")
    found = {(s["mesh_dimension"], s["group_role"]) for s in telemetry.collectives(step=1)}
    assert found == {("tp", "sharded_data"), ("pp", "tensor")}
    points = telemetry.metric("pytorch.collective.calls")
    assert {point.attributes["pytorch.collective.group"] for point in points} == {"tp", "pp"}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("data", "dp DP dp_replicate replicate data_parallel dp_replicate_dp_shard"),
        ("sharded_data", "fsdp dp_shard shard data_parallel_shard"),
        ("tensor", "tp tensor_parallel TensorParallel tensor-model-parallel"),
        ("pipeline", "pp pipe pipeline_parallel"),
        ("expert", "ep expert_parallel"),
        ("context", "cp context_parallel"),
        (None, "x model world dp_cp dp_tp dp_shard_cp parallel"),
    ],
)
def test_a_dimensions_name_gives_its_role(role, names):
    assert {roles.of_dimension(name) for name in names.split()} == {role}


@pytest.mark.parametrize(
    ("claims", "settled"),
    [
        ([("tensor", "mesh"), ("data", "ddp")], ("data", "ddp")),
        ([("data", "ddp"), ("sharded_data", "fsdp")], ("sharded_data", "fsdp")),
        ([("data", "ddp"), ("pipeline", "pipelining"), ("data", "mesh")], (None, None)),
        ([("tensor", "mesh"), ("data", "mesh")], (None, None)),
    ],
)
def test_use_outranks_a_name_and_equals_that_disagree_give_no_role(claims, settled):
    assert roles.settle(dict.fromkeys(claims)) == settled
