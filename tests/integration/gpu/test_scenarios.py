"""Torch's own NCCL code, with the host far ahead of the device.

The simulator's instant host makes the device's times depend on the program alone.
"""

import json
from statistics import median

import pytest
import torch
import torch.distributed as dist

from tests.support import cases, gpu
from tests.support.launching import Job, report

FORWARD, BACKWARD, LATE, STEPS, STRETCH = 0.02, 0.03, 0.04, 6, 3
HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")
WAITS = ["synchronous", "work_wait", "wait_tensor", "transfer", "batch", "coalesced"]
WAITS += ["side_stream", "work_wait_on_a_side_stream", "own_compute_stream", "ddp_buffers"]
WAITS += ["host_waits_for_the_device", "host_waits_for_a_stream", "host_waits_for_an_event"]
WAITS += ["in_backward_after_autograd_grad", "optimizer_on_its_own_stream"]
WAITS += ["host_waits_in_place_of_the_work", "work_waited_for_much_later"]


def launch(folder, *words, **settings):
    with Job(folder) as job:
        return cases.gpu_scenarios(job, *words, **settings)


@pytest.fixture(scope="module")
def scenarios(backend, tmp_path_factory):
    return launch(tmp_path_factory.mktemp(backend), backend, "exact")


@pytest.fixture(scope="module")
def bare(backend, tmp_path_factory):
    chosen = [*WAITS, "overlapped", "every_tenth", "timing_off"]
    return launch(tmp_path_factory.mktemp("bare"), backend, "bare", *chosen)


@pytest.fixture(scope="module")
def dispatched(tmp_path_factory):
    if not HAS_HOOKS:
        pytest.skip("the other tests use the dispatcher tap on this torch")
    return launch(tmp_path_factory.mktemp("tap"), "nccl", "exact", *WAITS, tap="dispatcher")


@pytest.fixture
def timed():
    if not gpu.has_a_device_each():
        pytest.skip("two ranks take turns on one GPU")


def about(seconds):
    return pytest.approx(seconds, abs=0.008 + seconds / 4 if gpu.ON_HARDWARE else 0.001)


def counted(job, scenario, name):
    return [told[name] - told["before"][name] for told in job.results(scenario)]


def stretched(seconds):
    """Where the host paces the device. On hardware, its delays are part of the truth."""
    return pytest.approx(seconds * STRETCH, abs=0.45 * LATE * STRETCH if gpu.ON_HARDWARE else 0.001)


def assert_rank_0_waits(job, name):
    telemetry = job.read(name)
    near = stretched if "host" in name or name == "ddp_buffers" else about
    waits = [telemetry.column("waiting", rank) for rank in (0, 1)]
    assert [len(each) >= STEPS - 2 for each in waits] == [True, True]
    assert (median(waits[0][1:]), median(waits[1][1:])) == (near(LATE), near(0))
    assert set(telemetry.step_values("step.timing")) == {"device"}


@pytest.mark.parametrize("name", WAITS)
def test_each_kind_of_wait_is_measured_on_the_compute_stream(scenarios, timed, name):
    assert_rank_0_waits(scenarios, name)


@pytest.mark.parametrize("name", WAITS)
def test_the_dispatcher_tap_measures_them_too(dispatched, timed, name):
    assert_rank_0_waits(dispatched, name)


def test_a_wait_that_we_cant_see_gets_no_all_clear_and_the_others_raise_no_doubt(scenarios):
    def doubts(name):
        return (
            "pytorch.run.unseen_communication"
            in scenarios.read(name).named("rank.exit")[0].attributes
        )

    def was_measured(name):  # as on a backend where `get_future` itself waits
        return min(scenarios.read(name).column("waiting", rank=0)[2:]) > LATE / 2

    assert [name for name in [*WAITS, "overlapped"] if doubts(name)] == []
    assert doubts("future_waited_for") is not was_measured("future_waited_for")
    assert doubts("wait_that_is_not_seen")
    assert (
        "a straggler can't be ruled out"
        in report(scenarios.out / "wait_that_is_not_seen")["verdict"]
    )


@gpu.only_simulated
def test_no_host_wait_stream_or_context_is_added(scenarios, bare):
    for scenario in [*WAITS, "overlapped"]:
        for name in ("host_waits", "streams_used", "contexts"):
            assert counted(scenarios, scenario, name) == counted(bare, scenario, name), scenario


@pytest.mark.parametrize("name", ["synchronous", "work_wait", "side_stream"])
def test_a_device_that_completes_late_gives_its_own_durations(scenarios, timed, name):
    telemetry = scenarios.read(name)
    for phase, seconds in (("forward", FORWARD), ("backward", BACKWARD)):
        assert median(span.seconds for span in telemetry.named(phase, rank=0)) == about(seconds)
    calls = [call for call in telemetry.collectives(rank=0) if call.get("step.number")]
    assert [call["timing"] for call in calls] == ["device"] * (STEPS - 1)
    assert median(call.seconds for call in calls) == about(LATE)
    steps = telemetry.steps()[1:]
    assert median(step.seconds for step in steps) == about(FORWARD + BACKWARD + LATE)
    assert median(step["step.communication.exposed.duration"] for step in steps) == about(LATE)
    assert telemetry.count("pytorch.step.duration", rank=0) == STEPS
    assert steps[0]["memory.usage.device_peak"] > 0
    telemetry.assert_whole()


def test_an_overlapped_call_stays_hidden_and_gets_no_made_up_duration(scenarios, timed):
    telemetry = scenarios.read("overlapped")
    assert median(telemetry.column("waiting", 0)) == about(0)
    assert median(telemetry.column("duration", 0)) == about(FORWARD + BACKWARD + 2 * LATE)
    untimed = [call for call in telemetry.collectives() if call["timing"] == "launch"]
    assert len(untimed) > STEPS
    assert {call.get("bus_bandwidth") for call in untimed} == {None}


def test_unfinished_device_work_is_not_data_wait(scenarios, timed):
    assert median(scenarios.read("loader_waits_for_the_device").column("data", 0)) == stretched(0)


def test_a_device_idles_at_least_while_the_host_sleeps(scenarios, timed):
    starved = scenarios.read("slow_loader")
    for name in ("data", "device_idle"):
        assert median(starved.column(name, 0)) > 0.55 * LATE * STRETCH
    assert starved.total("pytorch.step.device.idle.time", rank=0) > 0


def test_every_step_is_measured_and_overlapped_calls_are_timed_in_every_nth(scenarios):
    telemetry = scenarios.read("every_tenth")
    assert len(telemetry.column("waiting", 0)) == 100
    assert telemetry.count("pytorch.step.phase.duration", rank=0, phase="backward") == 100
    assert telemetry.count("pytorch.collective.duration", rank=0, operation="broadcast") == 100
    assert telemetry.count("pytorch.collective.duration", rank=0, operation="all_reduce") == 10


@gpu.only_simulated
def test_events_are_few_and_reused_and_zero_turns_them_off(scenarios, bare, backend):
    def added(scenario, name):
        return counted(scenarios, scenario, name)[0] - counted(bare, scenario, name)[0]

    # Torch's own keep no time. It makes more of them the more steps fit between its watchdog's rounds.
    assert 0 < added("every_tenth", "timed_events_created") < 40
    # Two for the fetch, for backward, for the optimizer, for the call that blocks and for the wait.
    # On nccl2, which is the default from torch 2.15, torch also calls wait() on its blocking calls.
    a_step = 12 if backend == "nccl2" or torch.__version__ >= "2.15" else 10
    assert added("every_tenth", "events_recorded") == pytest.approx(100 * a_step + 10 * 2, abs=8)
    assert added("timing_off", "events_recorded") == 0


def test_with_timing_off_nothing_is_made_up(scenarios):
    telemetry = scenarios.read("timing_off")
    assert {call["timing"] for call in telemetry.collectives()} == {"launch"}
    assert set(telemetry.step_values("step.unmeasured")) == {"no_device_timing"}


def test_a_device_that_is_far_behind_costs_a_bounded_pool(scenarios):
    telemetry = scenarios.read("small_pool")
    assert telemetry.total("torch_otel.dropped", kind="device_timings") > 0
    assert telemetry.total("pytorch.collective.calls", rank=0) == 40
    timings = {step["step.number"]: step["step.timing"] for step in telemetry.steps()}
    assert (timings[0], timings[19]) == ("device", "host")
    assert telemetry.count("pytorch.collective.duration", rank=0) < 10


def test_a_replay_is_a_timed_step_with_the_calls_that_were_captured(scenarios):
    telemetry = scenarios.read("graph_of_a_step")
    assert telemetry.count("pytorch.step.duration", rank=0) == 30
    assert telemetry.total("pytorch.collective.calls", rank=0) == 30
    assert [call["sequence"] for call in telemetry.collectives(rank=0)] == list(range(1, 21))
    replays = telemetry.named("cuda_graph.replay", rank=0)
    assert median(replay.seconds for replay in replays) > 0.85 * (FORWARD + BACKWARD)


def test_a_rank_that_replays_matches_one_that_does_not(scenarios):
    telemetry = scenarios.read("graph_on_one_rank")
    for rank in (0, 1):
        calls = telemetry.collectives(rank=rank)
        assert [(c["step.number"], c["sequence"]) for c in calls] == [
            (n, n + 1) for n in range(STEPS)
        ]


@pytest.mark.skipif(
    not hasattr(torch.cuda.CUDAGraph, "capture_end_post"), reason="needs torch 2.14"
)
@pytest.mark.parametrize("kind", ["synchronous", "work_wait", "wait_tensor", "side_stream"])
def test_each_kind_of_wait_is_measured_inside_a_graph(scenarios, timed, kind):
    assert_rank_0_waits(scenarios, f"graph_{kind}")
    assert len(scenarios.read(f"graph_{kind}").column("graph")) == 2 * STEPS


def test_a_graph_whose_template_the_job_keeps_gets_no_node_of_ours(scenarios):
    steps = scenarios.read("graph_that_the_job_keeps").step_values("step.unmeasured")
    assert steps == ["cuda_graph"] * 2 * STEPS


def test_a_graph_that_holds_no_collective_is_a_ranks_own_time(scenarios, timed):
    telemetry = scenarios.read("graph_of_compute")
    own = [median(telemetry.column("graph", rank)) for rank in (0, 1)]
    assert own == [about(FORWARD + BACKWARD), about(FORWARD + BACKWARD + LATE)]


@gpu.only_simulated
@pytest.mark.parametrize("name", ["graph_of_a_step", "graph_of_compute", "capture_on_a_thread"])
def test_no_event_is_touched_during_any_threads_capture(scenarios, name):
    assert counted(scenarios, name, "event_calls_during_capture") == [0, 0]
    assert scenarios.read(name).count("pytorch.step.duration", rank=0) >= 4


def test_a_stall_shows_what_the_stream_has_not_got_to(scenarios):
    stalls = scenarios.read("stalled_stream").named("stall", rank=0)
    stall = next(each for each in stalls if '"issued": 5' in each["stall.groups"][0])
    (group,) = map(json.loads, stall["stall.groups"])
    assert (group["issued"], group["completed"], group["arrived"]) == (5, 3, 3)
    calls = [json.loads(call) for call in stall["stall.in_flight"]]
    assert [(call["sequence"], call["arrived"]) for call in calls] == [(4, False), (5, False)]
    assert stall["stall.device"] == "computing"
