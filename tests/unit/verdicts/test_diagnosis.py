"""Faults planted in real jobs, and what the report makes of them."""

import json
import shutil

import pytest

from tests.support.launching import in_process, report, verdicts


@pytest.fixture
def hung(run_of):
    return run_of("hang")


@pytest.fixture
def late(run_of):
    return run_of("late_straggler")


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "cause"),
    [
        ("dead_link", "hang", [0, 1], "not_completed"),
        ("chain", "hang", [2], "not_arrived"),  # through overlapping groups
        ("timeout", "hang", [1], "not_arrived"),
        ("other_operation", "mismatch", [1], "operation"),
        ("other_dtype", "mismatch", [0], "dtype"),  # though the job finishes
        ("other_size", "mismatch", [1], "size"),
        ("killed", "failure", [0], "killed"),
        ("vanished", "failure", [0], "vanished"),
        ("exited", "failure", [0], "exited"),
        ("killed_under_spawn", "failure", [1], "killed"),
        ("raises_under_spawn", "failure", [0], "exception"),
        ("slow_data", "straggler", [1], "data"),
        ("straggler_in_a_subgroup", "straggler", [1], "forward"),
    ],
)
def test_the_fault_is_named_and_not_the_ranks_that_it_held_up(run_of, name, kind, ranks, cause):
    assert verdicts(run_of(name).out) == [(kind, ranks, cause)]


def test_a_live_hang_names_the_rank_the_operation_and_the_stack(hung):
    (finding,) = report(hung.out)["findings"]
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
    assert in_process("report", hung.out).stdout.startswith(finding["summary"])


def edited(run, folder, edit):
    """A copy of a real run, with each span passed through `edit`."""
    shutil.copytree(run.out, folder)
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


def test_a_job_that_resumed_is_not_hung(run_of):
    summary = report(run_of("pause").out)
    assert summary["findings"] == []
    assert "then went on" in summary["notes"][0]


def test_a_slow_join_is_a_hang_only_until_the_last_rank_comes(run_of):
    run = run_of("slow_join")
    assert verdicts(run.folder / "joining") == [("hang", [2], "not_arrived")]
    summary = report(run.out)
    assert (summary["findings"], summary["steps"], bool(summary["other_runs"])) == ([], 3, True)
    for provisional in summary["other_runs"]:
        assert verdicts(run.out, "--run", provisional) == []


def test_an_uncaught_exception_is_the_failure(run_of):
    (finding,) = report(run_of("raises").out)["findings"]
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("failure", [1], 5)


def test_ctrl_c_on_a_hung_job_gives_the_hang_before_any_stall(run_of):
    (finding,) = report(run_of("ctrl_c_on_a_hang").out)["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("hang", [1], "not_arrived")
    assert "time.sleep(3600)" in finding["stacks"]["1"]


@pytest.mark.parametrize(("name", "said"), [("ctrl_c", "Ctrl-C"), ("terminated", "or was killed")])
def test_a_healthy_job_that_is_stopped_has_no_culprit_and_says_so(run_of, name, said):
    assert verdicts(run_of(name).out) == []
    assert said in in_process("report", run_of(name).out).stdout


def test_a_loader_workers_own_error_is_shown(run_of):
    (finding,) = report(run_of("worker_raises").out)["findings"]
    assert finding["summary"].endswith("OSError: corrupt jpeg")
    assert "in decode" in finding["stacks"]["0"]


def test_each_attempt_under_one_run_id_has_its_own_verdict(run_of):
    folder = run_of("restarted_under_one_name").out
    newest = report(folder)
    assert (newest["run_id"], newest["findings"]) == ("kept", [])
    assert verdicts(folder, "--run", newest["other_runs"][0]) == [("failure", [1], "exception")]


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
