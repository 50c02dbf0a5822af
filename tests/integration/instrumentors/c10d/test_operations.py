import pytest

from tests.support.launching import Job

RANKS = (0, 1)


@pytest.fixture(scope="module")
def scenarios(tap, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp(tap))
    return job.ranks("collective_scenarios.py", launcher=False, tap=tap).wait()


@pytest.mark.parametrize("rank", RANKS)
def test_every_variant_is_recorded_once_with_its_size(scenarios, rank):
    calls = scenarios.read("variants").collectives(rank=rank)
    assert [(call.name, call["size"]) for call in calls] == [
        ("all_gather", 8),
        ("all_gather", 16),
        ("reduce_scatter", 24),
        ("reduce_scatter", 32),
        ("gather", 40),
        ("scatter", 48),
        ("reduce", 56),
        ("broadcast", 8),
        ("all_reduce", 36),
        ("all_gather", 40),
        ("all_gather", 88),
        ("reduce_scatter", 104),
        ("all_to_all", 24),
        ("all_reduce", 2 * 8 + 2 * 4),
        ("barrier", 0),
        ("barrier", 0),
    ]
    assert [call["sequence"] for call in calls] == list(range(1, 17))
    assert [call.get("root") for call in calls[3:9]] == [None, 1, 1, 1, 1, None]
    assert [call["dtype"] for call in calls[5:8]] == ["float32", "float64", "int8"]
    assert {(call["backend"], call["group_size"]) for call in calls} == {("gloo", 2)}
    assert "launch" not in {call["timing"] for call in calls}


def test_bus_bandwidth_has_each_operations_factor(scenarios):
    factors = {"all_reduce": 1, "broadcast": 1, "reduce": 1}
    calls = [call for call in scenarios.read("variants").collectives() if call["size"]]
    assert {call.name for call in calls} > factors.keys()
    for call in calls:
        expected = call["size"] / call.seconds * factors.get(call.name, 0.5)
        assert call["bus_bandwidth"] == pytest.approx(expected, rel=0.01)


def test_metrics_agree_with_spans(scenarios):
    telemetry = scenarios.read("variants")
    assert telemetry.total("pytorch.collective.calls", rank=1) == 16
    assert telemetry.count("pytorch.collective.duration", rank=1) == 16
    assert telemetry.total("pytorch.collective.io", rank=1, operation="all_gather") == 152
    assert telemetry.total("pytorch.collective.errors") == 0


def test_all_to_all_counts_the_larger_side(scenarios):
    assert [call["size"] for call in scenarios.read("uneven_all_to_all").collectives()] == [40, 40]


def test_objects_travel_as_sizes_then_bytes(scenarios):
    calls = scenarios.read("objects").collectives(rank=0)
    assert [call.name for call in calls] == ["all_gather"] * 2 + ["broadcast"] * 2
    assert calls[3]["size"] > 100


@pytest.mark.parametrize(
    "name", ["objects", "abandoned", "wait_timeout", "rejected", "threads", "groups"]
)
def test_results_and_errors_are_as_without_us(scenarios, name):
    assert scenarios.results(name) == scenarios.results(f"{name}.bare")
    assert any(scenarios.results(name))


def test_meta_and_fake_tensors_are_not_traffic(scenarios):
    assert [call["size"] for call in scenarios.read("not_traffic").collectives(rank=0)] == [16]


def test_async_work_ends_at_completion_not_at_launch_or_wait(scenarios):
    telemetry = scenarios.read("completion")
    call, after_launch, before_wait = (
        telemetry.one(name, rank=0) for name in ("all_reduce", "barrier", "broadcast")
    )
    assert call["timing"] == "completion"
    assert after_launch.start < call.end < before_wait.start


def test_work_with_no_future_ends_at_its_wait(scenarios):
    telemetry = scenarios.read("no_future")
    pairs = [
        [telemetry.one("reduce_scatter", rank=rank) for rank in RANKS],
        [telemetry.one(name, sequence=1) for name in ("recv", "send")],
    ]
    for call, peers in pairs:
        assert call["timing"] in ("wait", "completion")
        # The peer comes late. Each process places its spans on the wall clock to within a millisecond.
        assert call.end > peers.start - 2e6


def test_transfers_are_numbered_per_peer_even_from_any_source(scenarios):
    telemetry = scenarios.read("no_future")
    for name, peer in (("send", 0), ("recv", 1)):
        seen = [(c["sequence"], c["size"], c["peer"]) for c in telemetry.named(name)]
        assert seen == [(1, 4, peer), (2, 8, peer), (3, 12, peer)]


def test_work_that_outlives_its_step_stays_in_the_steps_trace(scenarios):
    telemetry = scenarios.read("outlives_its_step")
    call = telemetry.one("all_reduce", rank=0)
    assert (telemetry.root(call).name, call["timing"]) == ("step", "completion")
    assert call.end > telemetry.parent(call).end


def test_abandoned_handles_keep_no_tensor_and_have_no_duration(scenarios):
    telemetry = scenarios.read("abandoned")
    assert scenarios.results("abandoned") == [True, True]
    assert [call["timing"] for call in telemetry.collectives()] == ["launch"] * 2
    assert telemetry.count("pytorch.collective.duration") == 0


@pytest.mark.parametrize("name", ["timeout", "wait_timeout", "rejected"])
def test_an_error_gives_an_error_span_and_a_count(scenarios, name):
    telemetry = scenarios.read(name)
    (failed,) = (call for call in telemetry.collectives() if call.error)
    assert (failed["rank"], failed["error.type"]) == (0, "RuntimeError")
    assert telemetry.total("pytorch.collective.errors") == 1


def test_a_timeout_reaches_the_user_unchanged(scenarios):
    assert scenarios.results("timeout") == scenarios.results("timeout.bare")
    assert "Timed out" in scenarios.results("timeout")[0][1]


def test_a_rejected_call_leaves_sequences_in_step(scenarios):
    assert [call["sequence"] for call in scenarios.read("rejected").named("all_reduce")] == [1, 1]


def test_threads_lose_no_call(scenarios):
    telemetry = scenarios.read("threads")
    assert len({(c["group"], c["sequence"]) for c in telemetry.collectives(rank=0)}) == 150
    assert telemetry.count("pytorch.collective.duration", rank=0) == 150


def test_groups_get_spans_and_are_not_kept_alive(scenarios):
    telemetry = scenarios.read("groups")
    first = telemetry.named("new_group", rank=1)[0]
    assert (first["group_ranks"], first["timeout"], first["backend"]) == ("1", 45, "gloo")
    assert len(telemetry.named("new_group", rank=0)) == 4
    assert len({call["group"] for call in telemetry.named("all_reduce")}) == 3
    assert scenarios.results("groups") == [[True] * 3] * 2


def test_a_mesh_dimension_names_its_group(scenarios):
    telemetry = scenarios.read("mesh")
    assert {span.get("mesh_dimension") for span in telemetry.named("new_group")} >= {"tp"}
    assert telemetry.total("pytorch.collective.calls", group="dp") == 2


def test_all_traces_are_whole(scenarios):
    scenarios.telemetry.assert_whole()
