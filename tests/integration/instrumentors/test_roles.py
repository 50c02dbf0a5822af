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
    "described": {("0,1", "tensor", "group_desc"), ("0-3", None, None)},
    "misleading_names": {("0,2", "sharded_data", "fsdp"), ("0,1", "tensor", "parallelize_module")},
    "hsdp": {("0,2", "data", "fsdp"), ("0,1", "sharded_data", "fsdp")},
    "fsdp1": {("0-3", "sharded_data", "fsdp")},
    "experts": {("0,1", "expert", "parallelize_module")},
    "two_uses": {("0-3", None, None)},
    "instrumented_late": {("0-3", "data", "ddp"), ("0,1", "tensor", "mesh")},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_ranks_exit_lists_its_groups_and_their_roles(scenarios, name):
    assert groups_of(scenarios.read(name).one("rank.exit", rank=0)) == EXPECTED[name]


@pytest.mark.parametrize("name", ["misleading_names", "hsdp", "fsdp1"])
def test_steps_list_them_too_and_the_losses_are_those_of_a_bare_run(scenarios, name):
    assert [groups_of(lane) for lane in scenarios.read(name).steps()] == [EXPECTED[name]] * 3
    assert scenarios.results(name) == scenarios.results(f"{name}.bare") != []


def test_spans_have_the_role_and_metrics_keep_the_dimensions_name(scenarios):
    telemetry = scenarios.read("misleading_names")
    found = {(s["mesh_dimension"], s["group_role"]) for s in telemetry.collectives(step=1)}
    assert found == {("tp", "sharded_data"), ("pp", "tensor")}
    points = telemetry.metric("pytorch.collective.calls")
    assert {point.attributes["pytorch.collective.group"] for point in points} == {"tp", "pp"}


def test_fsdp1_has_an_origin_its_modules_names_and_a_forward_phase(scenarios):
    telemetry = scenarios.read("fsdp1")
    calls = telemetry.collectives(step=1, rank=0)
    assert {(s["origin"], s["fsdp.module"]) for s in calls} == {("fsdp", "0"), ("fsdp", "1")}
    phases = telemetry.children(telemetry.steps()[1])
    assert [span.name for span in phases] == ["data", "forward", "backward", "optimizer"]
    assert phases[0].end < phases[1].start < phases[1].end < phases[2].start  # not inferred


@pytest.mark.parametrize(
    ("name", "ranks"), [("misleading_names", [0, 2]), ("described", [0, 2]), ("hsdp", [0, 1, 2, 3])]
)
def test_ranks_that_share_a_batch_count_it_once_for_the_job(scenarios, name, ranks):
    telemetry = scenarios.read(name)
    counted = {p.attributes["pytorch.rank"]: p.value for p in telemetry.metric("pytorch.job.items")}
    assert counted == dict.fromkeys(ranks, 12)
    assert telemetry.total("pytorch.step.items") == 48


def test_a_ranks_exit_totals_its_calls_by_the_groups_name_on_spans(scenarios):
    telemetry = scenarios.read("misleading_names")
    totals = [json.loads(text) for text in telemetry.one("rank.exit", rank=0)["run.calls"]]
    assert sum(total["calls"] for total in totals) == len(telemetry.collectives(rank=0))
    for total in totals:
        wanted = {key: total[key] for key in ("operation", "group", "origin")}
        spans = telemetry.collectives(rank=0, **wanted)
        assert (total["calls"], total["size"]) == (len(spans), sum(s["size"] for s in spans))
        assert total["p99"] == pytest.approx(max(s.seconds for s in spans), rel=0.02)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("data", "dp DP dp_replicate replicate data_parallel dp_replicate_dp_shard"),
        ("sharded_data", "fsdp dp_shard shard data_parallel_shard"),
        (
            "tensor",
            "tp tensor_parallel TensorParallel tensor-model-parallel TENSOR_MODEL_PARALLEL_GROUP",
        ),
        ("pipeline", "pp pipe pipeline_parallel"),
        ("expert", "ep expert_parallel"),
        ("context", "cp context_parallel"),
        (
            None,
            "x model world dp_cp dp_tp dp_shard_cp parallel MODEL_PARALLEL_GROUP DATA_PARALLEL_GROUP_WITH_CP",
        ),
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
