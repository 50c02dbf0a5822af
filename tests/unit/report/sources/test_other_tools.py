"""Flight Recorder's dumps and torch.profiler's traces, as sources of a report."""

import gzip
import json
import os
import pickle

import pytest

from tests.support.launching import in_process, report, verdicts
from tests.support.other_tools import done, dump, entry, trace, write_dumps

WORLD = {"0": range(4)}
PAIRS = {"0": range(4), "1": [0, 1], "2": [2, 3]}
WAITS = [*done(1, 5), entry("all_reduce", 6)]


def as_json(whole):
    return json.dumps(whole).encode()


def as_version_1(whole):
    dropped = ("process_group", "collective_seq_id", "p2p_seq_id", "is_p2p")
    entries = [
        {"seq_id": e["collective_seq_id"], **{k: v for k, v in e.items() if k not in dropped}}
        for e in whole["entries"]
    ]
    return pickle.dumps({"version": "1.0", "entries": entries}, 2)


@pytest.mark.parametrize(
    "form", [pickle.dumps, as_json, as_version_1, lambda d: gzip.compress(as_json(d))]
)
def test_the_rank_that_never_issued_the_call_is_named(tmp_path, form):
    write_dumps(tmp_path, {0: WAITS, 1: WAITS, 2: done(1, 5), 3: WAITS}, WORLD, form)
    assert verdicts(tmp_path) == [("hang", [2], "not_arrived")]
    assert "can't say" in report(tmp_path)["notes"][-1]


IN_A_PAIR = [*done(1, 5), entry("all_gather", 9, "2")]
HANGS = {
    "waits are followed across groups": ({0: WAITS, 1: WAITS, 2: IN_A_PAIR, 3: done(1, 5)}, [3]),
    "a call behind another has not arrived": (
        {0: WAITS, 1: WAITS, 2: [*IN_A_PAIR, WAITS[-1]], 3: []},
        [3],
    ),
    "every absent rank is named": ({0: WAITS, 1: [], 2: IN_A_PAIR, 3: []}, [1, 3]),
    "the rank with no dump": ({0: WAITS, 1: WAITS, 3: WAITS}, [2]),
    "a rank with no dump may only be waiting": ({0: WAITS, 1: done(1, 5), 3: WAITS}, [1]),
    "rings that wrapped at other points": (
        {0: WAITS[3:], 1: WAITS[1:], 2: done(5, 5), 3: WAITS[5:]},
        [2],
    ),
    "a call that is over for its peers": (
        {
            0: WAITS,
            1: [*done(1, 3), *(entry("all_reduce", n) for n in (4, 5, 6))],
            2: WAITS,
            3: WAITS,
        },
        [1],
    ),
    "a call that its peers have started": (
        {n: [entry("all_reduce", 6, state="started" if n else "scheduled")] for n in range(4)},
        [0],
    ),
    "a transfer's peer is its place in the group": (
        {0: WAITS, 1: WAITS, 2: [*done(1, 5), entry("recv 0<-1", 3, "2")], 3: []},
        [3],
    ),
    "a ring that lost the call it is at": (
        {
            **dict.fromkeys(
                (0, 1, 3),
                dump(
                    [entry("all_reduce", 900)],
                    PAIRS,
                    pg_status={"0": {"last_completed_collective": "5"}},
                ),
            ),
            2: done(1, 5),
        },
        [2],
    ),
}


@pytest.mark.parametrize("name", HANGS)
def test_only_the_ranks_at_fault_are_blamed(tmp_path, name):
    by_rank, at_fault = HANGS[name]
    assert verdicts(write_dumps(tmp_path, by_rank, PAIRS)) == [("hang", at_fault, "not_arrived")]


def test_a_call_that_all_are_in_blames_the_network(tmp_path):
    write_dumps(tmp_path, dict.fromkeys(range(4), WAITS), WORLD)
    assert verdicts(tmp_path) == [("hang", [0, 1, 2, 3], "not_completed")]


@pytest.mark.parametrize(
    ("odd", "cause"),
    [(entry("broadcast", 6), "operation"), (entry("all_reduce", 6, size=9), "size")],
)
def test_a_mismatch_is_named(tmp_path, odd, cause):
    write_dumps(tmp_path, {0: WAITS, 1: [*done(1, 5), odd], 2: WAITS, 3: WAITS}, WORLD)
    assert verdicts(tmp_path) == [("mismatch", [1], cause)]


def test_dumps_of_a_job_at_rest_show_no_hang(tmp_path):
    summary = report(write_dumps(tmp_path, dict.fromkeys(range(4), done(1, 5)), WORLD))
    assert (summary["findings"], summary["verdict"][:19]) == ([], "These dumps show no")


@pytest.mark.parametrize(
    ("timeout_ms", "found"), [(1000, [("hang", [1], "not_arrived")]), (10**15, [])]
)
def test_on_gloo_a_rank_is_behind_only_if_its_peers_could_have_timed_out(
    tmp_path, timeout_ms, found
):
    retired = {"profiling_name": "gloo:all_reduce", "retired": True, "timeout_ms": timeout_ms}
    calls = [entry("all_reduce", number, **retired) for number in range(1, 7)]
    write_dumps(tmp_path, {0: calls, 1: calls[:-1]}, {"0": [0, 1]})
    assert verdicts(tmp_path) == found
    assert any("looks finished" in note for note in report(tmp_path)["notes"])


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_files_are_refused_by_name_and_the_rest_are_read(tmp_path):
    write_dumps(tmp_path, {0: WAITS, 1: done(1, 5), 2: WAITS, 3: WAITS}, WORLD)
    whole = (tmp_path / "nccl_trace_rank_3").read_bytes()
    bad = {
        "nccl_trace_rank_3": whole[:-40],
        "nccl_trace_rank_4": pickle.dumps({"entries": MakesAFolder(tmp_path / "ran")}),
        "nameless": whole,
        "notes.txt": b"it hung at midnight",
    }
    for name, data in bad.items():
        (tmp_path / name).write_bytes(data)
    summary = report(tmp_path)
    assert summary["findings"][0]["ranks"] == [1]
    assert all(any(f"{name} was skipped" in note for note in summary["notes"]) for name in bad)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("packed", [bytes, gzip.compress, lambda text: b"\xef\xbb\xbf" + text])
def test_a_trace_gives_the_budget_its_bottleneck_and_the_profile(tmp_path, old, packed):
    (path := tmp_path / "host.pt.trace.json").write_bytes(
        packed(trace(steps=2, data=47_000, old=old))
    )
    summary = report(path)
    assert (summary["steps"], summary["budget"]["wall"]) == (2, pytest.approx(0.2))
    assert [(e["cause"], e["share"]) for e in summary["bottlenecks"]] == [
        ("input", pytest.approx(0.47))
    ]
    phases = summary["ranks"][0]["phases"]
    assert [phases[n] for n in ("forward", "backward", "optimizer")] == pytest.approx(
        [0.02, 0.03, 0.002], abs=1e-4
    )
    kernel, operator = (summary["profile"][kind][0] for kind in ("kernels", "operators"))
    assert (kernel["name"], kernel["share"]) == ("scale", pytest.approx(32 / 53, abs=0.01))
    assert (operator["name"], operator["share"]) == ("aten::mul", pytest.approx(0.3, abs=0.01))


def test_traces_of_several_ranks_give_the_straggler_and_its_operator(tmp_path):
    for rank in range(4):
        extra = {"forward": 50_000} if rank == 2 else {"waiting": 30_000}
        (tmp_path / f"node_{70 + rank}.pt.trace.json").write_bytes(trace(rank, 4, steps=8, **extra))
    summary = report(tmp_path)
    assert verdicts(tmp_path) == [("straggler", [2], "forward")]
    assert [(e["rank"], e["name"]) for e in summary["profile"]["differences"]] == [(2, "aten::mm")]
    assert in_process("report", "--all", "--html", tmp_path / "page.html", tmp_path).returncode == 0


def test_a_schedules_cycles_are_joined_and_a_repeat_of_one_is_not(tmp_path):
    for number, first in enumerate((2, 7, 12, 12)):
        (tmp_path / f"host.{number}.json").write_bytes(trace(steps=3, first=first))
    summary = report(tmp_path)
    assert (summary["steps"], sum("a newer trace" in note for note in summary["notes"])) == (9, 1)
    assert summary["profile"]["operators"][0]["seconds_per_step"] == pytest.approx(0.03, abs=1e-3)


def test_a_cut_trace_is_refused_by_name(tmp_path):
    (tmp_path / "rank1.json").write_bytes(trace(1, 2)[:-500])
    refused = in_process("report", tmp_path)
    assert (refused.returncode, "rank1.json was skipped: it is cut" in refused.stderr) == (2, True)
    (tmp_path / "rank0.json").write_bytes(trace(0, 2))
    assert report(tmp_path)["missing_ranks"] == [1]
