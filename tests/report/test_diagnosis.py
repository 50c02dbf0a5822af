"""Faults planted in real jobs, and what the report makes of them."""

import json
import os
import shutil
import signal
import sys
import time

import pytest

from tests.support.launching import (
    JOBS,
    TO_FILES,
    Job,
    command,
    eventually,
    free_port,
    report,
    verdicts,
)

STALL = {"stall_timeout": 1.5, "OTEL_METRIC_EXPORT_INTERVAL": 500}


def stalled_at(job, step, ranks):
    return eventually(
        lambda: len({s["rank"] for s in job.read().named("stall", step=step)}) == ranks, 180
    )


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("hung")) as job:
        job.ranks("ddp_job.py", "--fault", "hang", ranks=3, trace_first=2, **STALL)
        stalled_at(job, 5, ranks=3)
        eventually(lambda: job.read().total("pytorch.collective.oldest_age", rank=0) > 3)
        job.live = report(job.out)
    return job


def test_a_live_hang_names_the_rank_the_operation_and_the_stack(hung):
    (finding,) = hung.live["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("hang", [1], "not_arrived")
    last = hung.telemetry.named("stall", rank=1)[-1]
    missed = json.loads(last["stall.groups"][0])["issued"] + 1
    assert (finding["operation"], finding["group"], finding["sequence"]) == (
        "all_reduce",
        "0",
        missed,
    )
    assert finding["hosts"] == [last["host.name"]]
    assert "time.sleep(3600)" in finding["stacks"]["1"]
    assert command("report", hung.out).stdout.startswith(finding["summary"])


def test_all_ranks_stall_in_one_trace_and_the_gauges_go_on(hung):
    telemetry = hung.telemetry
    telemetry.assert_whole()
    assert len({stall.trace for stall in telemetry.named("stall", step=5)}) == 1
    assert [telemetry.total("pytorch.collective.active", rank=rank) for rank in range(3)] == [
        1,
        0,
        1,
    ]


def edited(job, folder, edit):
    """A copy of a real run, with each span passed through `edit`."""
    shutil.copytree(job.out, folder)
    for path in folder.rglob("*.traces.*"):
        documents = [
            json.loads(line)
            for line in path.read_text().splitlines(keepends=True)
            if line[-1] == "\n"
        ]
        for span in (
            s
            for d in documents
            for r in d["resourceSpans"]
            for c in r["scopeSpans"]
            for s in c["spans"]
        ):
            edit(
                int(path.name[4]), span, {pair["key"]: pair["value"] for pair in span["attributes"]}
            )
        path.write_text("".join(json.dumps(document) + "\n" for document in documents))
    return folder


def test_on_a_device_an_issued_call_is_not_an_arrival(hung, tmp_path):
    """Every host has issued sequence 9. Rank 2's device is still at 8 of another group, waiting for 1."""

    def call(group, sequence):
        return {
            "operation": "all_reduce",
            "group": group,
            "sequence": sequence,
            "size": 4,
            "device": True,
        }

    def edit(rank, span, attributes):
        if span["name"] == "stall":
            groups = [{"group": "x", "ranks": "0,2", "issued": 9, "completed": 8}] * (rank != 1)
            groups += [{"group": "y", "ranks": "1,2", "issued": 6 + rank, "completed": 7}] * (
                rank != 0
            )
            in_flight = [[call("x", 9)], [], [call("y", 8), call("x", 9)]][rank]
            for name, entries in (("groups", groups), ("in_flight", in_flight)):
                values = [{"stringValue": json.dumps(entry)} for entry in entries]
                attributes[f"pytorch.stall.{name}"]["arrayValue"] = {"values": values}

    (finding,) = report(edited(hung, tmp_path / "run", edit))["findings"]
    assert (finding["ranks"], finding["cause"], finding["group"]) == ([1], "not_arrived", "y")


def test_a_dead_link_is_told_apart(job):
    job.ranks("dead_link_job.py", **STALL)
    eventually(
        lambda: (
            sum(
                bool(s["stall.in_flight"])
                for s in {s["rank"]: s for s in job.read().named("stall")}.values()
            )
            == 2
        ),
        120,
    )
    assert verdicts(job.out) == [("hang", [0, 1], "not_completed")]


def test_through_overlapping_groups_the_origin_is_named(job):
    job.ranks("faulty_job.py", "--fault", "chain", "--rank", 2, ranks=3, **STALL)
    stalled_at(job, 5, ranks=3)
    assert verdicts(job.out) == [("hang", [2], "not_arrived")]


def test_a_timeout_names_the_rank_that_was_missing(job):
    job.launch("faulty_job.py", "--fault", "hang", "--timeout", 4).wait(succeeds=False)
    assert verdicts(job.out) == [("hang", [1], "not_arrived")]


def test_a_job_that_resumed_is_not_hung(job):
    job.ranks("faulty_job.py", "--fault", "pause", "--delay", 3, **STALL).wait()
    assert job.telemetry.named("stall", step=5)
    summary = report(job.out)
    assert summary["findings"] == []
    assert len(job.telemetry.named("data", step=5, rank=1)) == 1
    assert "then went on" in summary["notes"][0]
    job.telemetry.assert_whole()


def test_a_slow_join_is_a_hang_only_until_the_last_rank_comes(job):
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 3}
    words = [JOBS / "faulty_job.py", "--steps", 3]
    for rank in (0, 1):
        job.fork(*words, instrument=True, RANK=rank, **world, **TO_FILES, **STALL)
    stalled_at(job, None, ranks=2)
    assert verdicts(job.out) == [("hang", [2], "not_arrived")]
    job.fork(*words, instrument=True, RANK=2, **world, **TO_FILES, **STALL).wait()
    summary = report(job.out)
    assert (summary["findings"], summary["steps"], bool(summary["other_runs"])) == ([], 3, True)
    for provisional in summary["other_runs"]:
        assert verdicts(job.out, "--run", provisional) == []
        points = job.read().metric("pytorch.rank.info", id=provisional)
        assert 0 in [point.value for point in points]  # so that no alert waits for it


def test_another_operation_is_a_mismatch(job):
    job.ranks("ddp_job.py", "--fault", "mismatch", **STALL)
    stalled_at(job, 5, ranks=2)
    assert verdicts(job.out) == [("mismatch", [1], "operation")]


def test_another_dtype_is_a_mismatch_though_the_job_finishes(job):
    job.ranks("faulty_job.py", "--fault", "dtype", "--rank", 0).wait()
    assert verdicts(job.out) == [("mismatch", [0], "dtype")]


def test_another_size_is_a_mismatch(job):
    job.ranks("faulty_job.py", "--fault", "size").wait()
    assert verdicts(job.out) == [("mismatch", [1], "size")]


def test_an_uncaught_exception_exports_its_step_and_is_the_failure(job):
    job.launch("ddp_job.py", "--fault", "raise", trace_first=0, trace_every=0).wait(succeeds=False)
    lane = job.telemetry.steps(1)[-1]
    assert (lane["step.number"], lane["error.type"], lane.error) == (
        5,
        "ValueError",
        "planted failure",
    )
    (finding,) = report(job.out)["findings"]
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("failure", [1], 5)


@pytest.mark.parametrize(
    ("start", "fault", "cause"),
    [
        (Job.launch, "kill", "killed"),
        (Job.ranks, "kill", "vanished"),
        (Job.ranks, "exit", "exited"),
    ],
)
def test_the_rank_that_went_is_named_not_its_peers(job, start, fault, cause):
    start(job, "faulty_job.py", "--fault", fault, "--rank", 0, "--work", 0.2).wait(succeeds=False)
    assert verdicts(job.out) == [("failure", [0], cause)]


def test_a_rank_that_is_killed_under_mp_spawn_is_named(job):
    scratch = job.folder / "tmp"
    scratch.mkdir()
    job.start(sys.executable, JOBS / "api_job.py", "killed", free_port(), TMPDIR=scratch)
    assert verdicts(job.wait(succeeds=False).out) == [("failure", [1], "killed")]
    assert list(scratch.glob("torch-otel-*")) == []


def test_ctrl_c_on_a_hung_job_gives_the_hang_before_any_stall(job):
    job.ranks("faulty_job.py", "--fault", "hang")
    eventually(lambda: len(job.read().named("rank 0", step=4)) == 1, 120)
    time.sleep(4)
    for process in job.processes:
        process.send_signal(signal.SIGINT)
    (finding,) = report(job.wait(succeeds=False).out)["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("hang", [1], "not_arrived")
    assert "time.sleep(3600)" in finding["stacks"]["1"]


@pytest.mark.parametrize(
    ("number", "said"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "or was killed")]
)
def test_a_healthy_job_that_is_stopped_has_no_culprit_and_says_so(job, number, said):
    job.ranks("faulty_job.py", "--steps", 10_000, "--work", 0.1)
    eventually(lambda: len(job.read().named("rank 1")) > 3, 120)
    for process in job.processes:
        process.send_signal(number)
    job.wait(succeeds=False)
    assert verdicts(job.out) == []
    assert said in command("report", job.out).stdout


def test_a_loader_workers_own_error_is_shown(job):
    code = (
        "import torch, torch_otel; torch_otel.instrument(); torch.save(1, 'awake')\n"
        "def decode(batch): raise OSError('corrupt jpeg')\n"
        "list(torch.utils.data.DataLoader([1], collate_fn=decode, num_workers=1, multiprocessing_context='fork'))"
    )
    (finding,) = report(job.fork("-c", code).wait(succeeds=False).out)["findings"]
    assert finding["summary"].endswith("OSError: corrupt jpeg")
    assert "in decode" in finding["stacks"]["0"]


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    arguments = [
        "--fault",
        "backward",
        "--steps",
        70,
        "--since",
        50,
        "--delay",
        0.1,
        "--work",
        0.02,
    ]
    return Job(tmp_path_factory.mktemp("late")).ranks("faulty_job.py", *arguments).wait()


def test_a_rank_that_turns_slow_after_the_traced_steps_is_found(late):
    (finding,) = report(late.out)["findings"]
    assert (finding["ranks"], finding["cause"]) == ([1], "backward")
    assert finding["first_step"] == pytest.approx(50, abs=5)
    assert 0.5 < finding["share"] < 0.9


def test_clocks_may_differ_by_seconds(late, tmp_path):
    def edit(rank, span, attributes):
        for name in ("startTimeUnixNano", "endTimeUnixNano"):
            span[name] = str(int(span[name]) - 7 * 10**9 * rank)

    assert report(edited(late, tmp_path / "run", edit))["findings"] == report(late.out)["findings"]


def test_under_five_milliseconds_is_never_a_finding(late, tmp_path):
    def edit(rank, span, attributes):
        for name, value in attributes.items():
            for number in (
                value["arrayValue"]["values"]
                if "history" in name and not name.endswith(("step", "group", "sequence"))
                else ()
            ):
                number["doubleValue"] /= 25

    assert verdicts(edited(late, tmp_path / "run", edit)) == []


def test_a_straggler_is_found_within_its_subgroup(job):
    arguments = ["--pairs", "--fault", "forward", "--work", 0.15, "--delay", 0.1]
    assert verdicts(job.ranks("faulty_job.py", *arguments, ranks=4).wait().out) == [
        ("straggler", [1], "forward")
    ]


def test_a_kill_loses_at_most_five_seconds(job):

    job.ranks("faulty_job.py", "--steps", 10_000, "--work", 0.05, ranks=1, trace_every=1)
    eventually(lambda: len(job.read().named("step")) > 60, 120)
    killed_at = time.time_ns()
    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait(succeeds=False)
    assert killed_at - job.telemetry.named("step")[-1].end < 5e9
