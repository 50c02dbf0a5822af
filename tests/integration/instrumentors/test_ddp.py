import pytest
import torch

import torch_otel
from tests.support.launching import Job

FEATURES = ["no_sync", "static_graph", "unused", "join", "comm_hook", "zero", "scaler", "fsdp"]
PARAMETER_BYTES = 4 * (8 * 300 + 300 + 300 * 300 + 300)


@pytest.fixture(scope="module")
def scenarios(tap, tmp_path_factory):
    return (
        Job(tmp_path_factory.mktemp(tap)).ranks("ddp_scenarios.py", launcher=False, tap=tap).wait()
    )


@pytest.mark.parametrize("name", FEATURES)
def test_features_keep_their_weights_and_one_step_count(scenarios, name):
    assert scenarios.results(name) == scenarios.results(f"{name}.bare") != []
    telemetry = scenarios.read(name)
    telemetry.assert_whole()
    assert [telemetry.step_values("step.number", rank) for rank in (0, 1)] == [[0, 1, 2, 3]] * 2


def test_the_constructor_of_a_subclass_gives_one_typed_span(scenarios):
    span = scenarios.read("statistics").one("ddp.init", rank=1)
    assert (span["ddp.class"], span["ddp.module_name"], span["ddp.world_size"]) == (
        "Subclass",
        "Net",
        2,
    )
    assert (
        span["ddp.total_parameter_size_bytes"] == sum(span["ddp.bucket_sizes"]) == PARAMETER_BYTES
    )
    assert span["ddp.find_unused_parameters"] is False
    assert span["ddp.dtypes"] == ["float"]


def test_a_failed_constructor_shows_the_models_size(scenarios):
    span = scenarios.read("different_shapes").one("ddp.init", rank=1)
    assert (span["error.type"], span["ddp.total_parameter_size_bytes"]) == ("RuntimeError", 60)
    assert span.error.startswith(scenarios.results("different_shapes")[1])


def test_statistics_are_put_down_to_the_iteration_they_describe(scenarios):
    telemetry = scenarios.read("statistics")
    forward = telemetry.step_values("ddp.forward_compute_time")
    assert 0.3 <= forward[2] <= telemetry.steps()[2].seconds  # the one that sleeps
    assert telemetry.step_values("ddp.iteration") == [1, 2, 3, 4, None]


def test_statistics_become_metrics(record, lone_world):
    lone_world()
    recording, network = record(), torch.nn.Linear(2, 2)
    network.spare = torch.nn.Parameter(torch.ones(25))
    model = torch.nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
    model._register_builtin_comm_hook(torch.distributed.BuiltinCommHookType.ALLREDUCE)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
    telemetry, data = recording.finish(), torch_otel.ddp_logging_data(torch.compile(model))
    assert telemetry.total("pytorch.ddp.iteration") == data.iteration == 2
    assert telemetry.total("pytorch.ddp.unused_parameter_size") == 100
    for name in (
        "forward_compute",
        "backward_compute",
        "backward_comm",
        "backward_compute_comm_overlap",
    ):
        assert telemetry.total(f"pytorch.ddp.{name}_time") == getattr(data, f"{name}_time")
    assert (
        "ALLREDUCE"
        in telemetry.metric("pytorch.ddp.comm_hook")[0].attributes["pytorch.ddp.comm_hook"]
    )


def test_an_application_gets_the_same_data(scenarios):
    data = scenarios.results("logging_data")[0]
    assert (data["has_rebuilt_buckets"], sum(data["rebuilt_bucket_sizes"])) == (
        True,
        PARAMETER_BYTES,
    )
    with pytest.raises(TypeError, match="not Linear"):
        torch_otel.ddp_logging_data(torch.nn.Linear(1, 1))


def test_buckets_carry_their_index(scenarios):
    calls = scenarios.read("statistics").named("all_reduce", rank=0, step=3)
    assert [call["ddp.bucket.index"] for call in calls] == list(range(len(calls)))
    assert [call["size"] for call in calls] == scenarios.results("logging_data")[0][
        "rebuilt_bucket_sizes"
    ]
    assert len(calls) > 1


@pytest.mark.parametrize("name", ["no_sync", "static_graph", "unused", "comm_hook"])
def test_ddps_own_traffic_has_its_origin(scenarios, name):
    telemetry = scenarios.read(name)
    assert {call["origin"] for call in telemetry.collectives()} == {"ddp"}
    for step in range(4):
        gradients = telemetry.named("all_reduce", rank=0, step=step, dtype="float32")
        assert sum(call["size"] for call in gradients) >= PARAMETER_BYTES
        assert {telemetry.parent(call).name for call in gradients} == {"backward"}


def test_a_users_comm_hook_is_named(scenarios):
    assert scenarios.read("comm_hook").steps()[1]["ddp.comm_hook"] == "allreduce_hook"


def test_a_joined_rank_shadows_steps_without_counting_them(scenarios):
    telemetry = scenarios.read("join")
    assert telemetry.step_values("step.joined") == [None, True, True, None]
    assert [telemetry.count("pytorch.step.duration", rank=rank) for rank in (0, 1)] == [2, 4]


def test_fsdp_collectives_name_their_module_and_mesh_dimension(scenarios):
    telemetry = scenarios.read("fsdp")
    for name in ("all_gather", "reduce_scatter"):
        calls = telemetry.named(name, step=2, origin="fsdp")
        assert {call["fsdp.module"] for call in calls} == {"first", "FSDPNet"}
    assert {
        p.attributes["pytorch.collective.group"] for p in telemetry.metric("pytorch.collective.io")
    } == {"shard"}
