"""What real jobs export as they hang, die or waste time. tests/unit/verdicts judges such runs."""

import json
import re
import signal

import pytest

from tests.support import cases, gpu
from tests.support.launching import eventually, report

TRAIL = "step", "passes", "out_of_data", "odd_steps", "stopping", "aside", "group_count", "launched"


def last_word(telemetry, rank):
    """A rank's latest stall or exit, without anything that depends on time."""
    ends = [*telemetry.named("stall", rank=rank), *telemetry.named("rank.exit", rank=rank)]
    if not ends:
        return None
    end = max(ends, key=lambda span: span.end)
    trail = json.loads(end.get("rank.trail") or "{}")
    if any(each.get("collective.mesh_dimension") for each in telemetry.named("new_group")):
        trail.pop("group_count", None)  # how a mesh makes its groups depends on torch's version
    stacks = ("code.stacktrace", "stall.autograd_stacktrace", "stall.worker_stacktrace")
    text = "".join(end.get(name) or "" for name in stacks)
    calls = map(json.loads, end.get("stall.in_flight") or ())
    return {
        "span": (end.name, end.get("error.type"), end.get("rank.exit_code")),
        "trail": {key: trail.get(key) for key in TRAIL},
        "line": re.findall(r'_job\.py", line \d+, in .*\n +(.*)', text)[-1:],
        "waits_in": [(call["operation"], call["sequence"]) for call in calls][:1],
        "handling": end.get("exception.type"),
        "device": end.get("stall.device"),
    }


def assert_it_ends_as_recorded(job, recorded, ranks):
    """So the recording's verdict holds for today's code too. A busy host may stall a job early."""
    expected = [last_word(recorded.telemetry, rank) for rank in ranks]
    assert None not in expected
    found = []

    def is_as_expected():
        telemetry = job.read()
        found[:] = [last_word(telemetry, rank) for rank in ranks]
        return found == expected or all(process.poll() is not None for process in job.processes)

    try:
        eventually(is_as_expected)
    finally:
        telemetry = job.read()
        assert [last_word(telemetry, rank) for rank in ranks] == expected, job.output
    assert "torch-otel: fault" not in job.output


# The ranks whose ends are the same every time. The peers of one that dies race with their launcher.
STEADY = {
    "last_stage_converges": [1],
    "huge_tensor": [1],
    "groups_in_another_order": [2],
    "ring_of_receives": [0, 1, 2],
}


@pytest.mark.parametrize("name", [name for name in cases.PARTINGS if name != "killed_worker"])
def test_ranks_that_part_say_where_they_stand(job, run_of, name):
    cases.start_parting(job, name, stall_timeout=1)
    assert_it_ends_as_recorded(job, run_of(name), STEADY.get(name, [0, 1]))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("hang", [0, 1, 2]),
        ("chain", [0, 1, 2]),
        ("dead_link", [0, 1]),
        ("other_operation", [0, 1]),
        ("hang_beside_heartbeat", [0, 1]),
        ("exited", [0]),
        ("killed", [0]),
        ("killed_under_spawn", [1]),
        ("stubborn_rank", [1]),
        ("nccl_stuck_device_ddp", [0, 1]),
        ("nccl_stuck_device_fsdp", [0, 1]),
        ("nccl_stuck_device_pipeline", [0, 1]),
        ("gpu_stuck_host_tp", [0, 1]),
        ("gpu_stuck_host_fsdp1", [0, 1]),
        ("gpu_transfers_then_stuck", [0, 1]),
        ("gpu_stuck_in_backward", [0, 1]),
        ("gpu_graph_not_replayed", [0, 1]),
        ("gpu_graph_stuck_inside", [0, 1]),
    ],
)
def test_ranks_that_hang_or_die_say_where_they_stand(job, run_of, name, ranks):
    cases.CASES[name](job)
    assert_it_ends_as_recorded(job, run_of(name), ranks)
    assert list(job.folder.glob("tmp/torch-otel-*")) == []


@gpu.only_simulated
def test_the_other_backend_says_the_same_of_a_stuck_device(job, run_of, backend):
    cases.CASES[f"{backend}_stuck_device_fsdp"](job)
    eventually(
        lambda: [last_word(job.read(), r)["device"] for r in (0, 1)] == ["waiting", "computing"]
    )


def test_all_ranks_stall_in_one_trace_and_the_gauges_go_on(job):
    words = "ddp_job.py", "--fault", "hang"
    cases.hangs(job, *words, ranks=3, trace_first=2, OTEL_METRIC_EXPORT_INTERVAL=500)

    def in_flight():
        telemetry = job.read()
        return [telemetry.total("pytorch.collective.active", rank=rank) for rank in range(3)]

    eventually(lambda: job.read().total("pytorch.collective.oldest_age", rank=0) > 3)
    eventually(lambda: in_flight() == [1, 0, 1])
    job.telemetry.assert_whole()
    assert len({stall.trace for stall in job.telemetry.named("stall", step=5)}) == 1


def test_a_step_that_stalled_and_went_on_is_written_once(job):
    words = "--steps", 10, "--pause-at", 5
    job.ranks("compared_job.py", *words, **cases.STALL)
    cases.until_stalled(job, 5, ranks=2)
    (job.folder / "go-on-5").touch()
    assert len(job.wait().telemetry.named("data", step=5, rank=1)) == 1
    job.telemetry.assert_whole()


def test_ranks_that_stalled_while_joining_close_their_provisional_runs(job):
    cases.slow_join(job)
    closed = [end for end in job.telemetry.named("rank.exit") if end.get("attempt.successor")]
    assert closed  # one of the two ids may become the job's
    for end in closed:  # so that no alert waits for it
        assert 0 in [p.value for p in job.telemetry.metric("pytorch.rank.info", id=end["run.id"])]


def test_an_uncaught_exception_exports_its_step(job):
    cases.CASES["raises"](job)
    lane = job.telemetry.steps(1)[-1]
    assert (lane["step.number"], lane["error.type"], lane.error) == (
        5,
        "ValueError",
        "planted failure",
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [("worker_raises", "OSError: corrupt jpeg"), ("killed_worker", "DataLoader|Conn|EOF")],
)
def test_a_loader_workers_end_is_in_its_ranks_exit(job, name, words):
    cases.CASES[name](job)
    ends = eventually(lambda: job.read().named("rank.exit", rank=int(name == "killed_worker")))
    assert re.search(words, f"{ends[0]['error.type']} {ends[0].error}")


def test_ctrl_c_leaves_each_ranks_stack(job):
    job.ranks("faulty_job.py", "--fault", "hang", **cases.STALL)
    eventually(lambda: (last_word(job.read(), 1) or {}).get("line") == ["time.sleep(3600)"])
    end = job.signal(signal.SIGINT).wait(succeeds=False).telemetry.one("rank.exit", rank=1)
    assert end["error.type"] == "KeyboardInterrupt"
    assert "time.sleep(3600)" in end.events[0][1]["exception.stacktrace"]


def test_the_launcher_gives_the_last_calls_of_a_rank_that_gloo_aborts(job):
    cases.CASES["wrong_size"](job)
    (end,) = (each for each in job.telemetry.named("rank.exit") if each.get("rank.exit_code") == -6)
    assert json.loads(end["rank.last_calls"][-1])["size"] == 16
    assert json.loads(end["rank.trail"])["step"] == 31


@pytest.mark.parametrize(
    ("name", "rank", "key"), [("save_on_rank_0", 0, "aside"), ("trainer_stops", 1, "stopping")]
)
def test_a_trail_tells_of_a_checkpoint_or_a_trainers_stop(job, name, rank, key):
    cases.CASES[name](job)
    assert last_word(job.telemetry, rank)["trail"][key]


def test_a_preempted_job_has_its_figures_and_who_stopped_it(job):
    cases.preempted(job)
    assert {end.get("rank.stopped_by") for end in job.telemetry.named("rank.exit")} == {"signal"}
    assert job.telemetry.column("step", 1)


def test_attempts_share_a_launch_and_count_their_restarts(job):
    cases.restarted(job)
    ends = job.telemetry.named("rank.exit", rank=1)
    assert len({end["launch.id"] for end in ends}) == 1
    assert {(end["launch.restart_count"], end.get("error.type")) for end in ends} >= {
        (0, "ZeroDivisionError"),
        (1, None),
    }


def test_run_tells_once_of_a_hang_that_holds_the_gil_while_it_lasts(job):
    cases.holds_the_gil(job)
    assert job.output.count("the job has stalled, and is still running") == 1
    assert eventually(lambda: job.read().named("stall", rank=1, **{"stall.unresponsive": True}))


@pytest.mark.parametrize("work", cases.BACKGROUND)
def test_work_in_the_background_shifts_no_step(job, work):
    def numbers_by_sequence(rank):
        calls = job.telemetry.named("all_reduce", rank=rank, origin="ddp")
        return {call["sequence"]: call["step.number"] for call in calls}

    cases.CASES[f"beside_{work}"](job)
    job.telemetry.assert_whole()
    assert [job.telemetry.count("pytorch.step.duration", rank=rank) for rank in (0, 1)] == [20, 20]
    assert numbers_by_sequence(0) == numbers_by_sequence(1) != {}


def test_each_kind_of_waste_leaves_its_mark(job):
    job.ranks("waste_job.py", "--steps", 12, *cases.WASTE, launcher=False).wait()

    def column(name, key):
        return [each for span in job.read(name).spans for each in span.get(key) or ()]

    for name, key in {
        "steady_prefetcher": "data",
        "restarted_workers": "first_batch",
        "slow_disk": "checkpoint",
        "evaluation_on_rank_0": "evaluation",
        "evaluation_by_loader": "evaluation",
        "changing_shapes": "compilation",
        "slow_logging": "other",
    }.items():
        assert any(job.read(name).column(key)), name
    end = job.read("slow_dataset").one("rank.exit", rank=0)
    assert (end["run.loader.dataset"], end["run.loader.num_workers"]) == ("Reviews", 0)
    assert "size mismatch" in column("changing_shapes", "run.interruptions")[-1]
    assert "torch.save(" in column("slow_disk", "run.interruptions")[-1]


@pytest.mark.parametrize("trainer", ["hugging_face", "lightning"])
def test_a_trainers_evaluation_and_checkpoints_get_spans(job, trainer):
    cases.CASES[trainer](job)
    assert job.telemetry.named("evaluation")
    apis = {span["checkpoint.api"] for span in job.telemetry.named("checkpoint.save")}
    assert any(".Trainer." in api for api in apis)
    if trainer == "hugging_face":
        lane = job.telemetry.steps()[-1]
        assert lane["step.items.tokens"] == 8 * lane["step.items.samples"]
        assert lane["step.flops.source"] == "given"


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ("tp-fsdp", {"data": 2, "tensor": 2, "pipeline": 1}),
        ("pipeline-fsdp", {"data": 2, "tensor": 1, "pipeline": 2}),
    ],
)
def test_four_ranks_give_their_layout_and_count_each_sample_once(job, layout, sizes):
    job.ranks("parallel_job.py", "--layout", layout, "--steps", 4, ranks=4).wait()
    assert report(job.out)["layout"] == sizes
    assert job.telemetry.total("pytorch.job.items") == 2 * 4 * 16
