import json

import pytest

from tests.support.building import SIDE_THREAD, Builder
from torch_otel.model import names


def hung():
    """Ranks 0 and 2 wait in the sixth all-reduce, which rank 1 has not issued."""
    job = Builder(3).train(5)
    return job.stall(0, {"0": 6}, ("0", 6)).stall(1, {"0": 5}).stall(2, {"0": 6}, ("0", 6))


def test_the_rank_that_never_arrived_is_named_with_its_stack():
    (finding,) = hung().findings()
    assert (
        finding.summary
        == "Rank 1 (on node1) never arrived at all_reduce (sequence 6 of group 0 of ranks 0-2), in step 5."
    )
    assert (finding.cause, finding.stacks) == ("not_arrived", {"1": "the stack of rank 1"})


def test_a_rank_that_only_passes_the_wait_on_is_not_blamed():
    job, members = Builder(3), {"a": "0,1", "b": "1,2"}
    job.stall(0, {"a": 1}, ("a", 1), members=members)
    job.stall(1, {"a": 0, "b": 1}, ("b", 1), members=members).stall(2, {"b": 0}, members=members)
    assert job.verdicts() == [("hang", [2], "not_arrived")]


def test_ranks_that_wait_for_each_other_are_a_deadlock():
    job = Builder(2).stall(0, {"a": 1, "b": 0}, ("a", 1)).stall(1, {"a": 0, "b": 1}, ("b", 1))
    (finding,) = job.findings()
    assert finding.ranks == [0, 1]
    assert finding.advice.startswith("These ranks wait for each other.")


@pytest.mark.parametrize(("in_flight", "cause"), [([("0", 6)], "not_completed"), ([], "unknown")])
def test_with_nobody_absent_all_are_named(in_flight, cause):
    job = Builder(2).stall(0, {"0": 6}, *in_flight).stall(1, {"0": 6}, *in_flight)
    assert job.verdicts() == [("hang", [0, 1], cause)]


def test_a_rank_that_issued_less_is_behind_though_nothing_is_known_to_be_in_flight():
    job = Builder(2).stall(0, {"0": 5}).stall(1, {"0": 6})
    assert job.verdicts() == [("hang", [0], "not_arrived")]


@pytest.mark.parametrize("work", ["collective", "phase"])
@pytest.mark.parametrize("thread", [SIDE_THREAD, {}], ids=["side", "training"])
def test_only_the_training_threads_work_shows_that_a_job_went_on(work, thread):
    job = hung()
    for rank in range(3):
        if work == "collective":
            job.call(rank, 1, group="heartbeat", more=thread)
        else:
            job.span("forward", rank, {names.STEP_NUMBER: 5, **thread})
    assert job.verdicts() == ([("hang", [1], "not_arrived")] if thread else [])
    assert ("then went on" in job.report()["notes"][0]) == (not thread)


@pytest.mark.parametrize("thread", [SIDE_THREAD, {}], ids=["side", "training"])
def test_only_the_training_threads_timeout_is_where_training_waits(thread):
    job = Builder(2).train(5).call(0, 6, seconds=30, error="Timed out", more=thread)
    assert job.verdicts() == ([] if thread else [("hang", [1], "not_arrived")])
    assert job.report()["collectives"][0]["errors"] == 1


def test_a_side_threads_later_failure_does_not_hide_the_training_threads():
    job = Builder(2).train(5).call(0, 6, seconds=30, error="Timed out")
    (finding,) = job.call(
        0, 9, group="side", seconds=40, error="Timed out", more=SIDE_THREAD
    ).findings()
    assert finding.details == {"operation": "all_reduce", "group": "0", "sequence": 6}


@pytest.mark.parametrize("peer_exits_in", [0.1, 10])
@pytest.mark.parametrize(("waited", "found"), [(-0.05, False), (2.9, False), (3.1, True)])
def test_at_ctrl_c_only_a_long_wait_is_a_hang(waited, found, peer_exits_in):
    job = Builder(2).train(5).call(0, 6, seconds=waited + peer_exits_in, error="Connection closed")
    job.now[0] += waited + peer_exits_in
    job.now[1] += waited
    job.exit(0, "KeyboardInterrupt").exit(1, "KeyboardInterrupt")
    assert job.verdicts() == [("hang", [1], "not_arrived")] * found


def stall_on_device(job, rank, arrived, *calls):
    job.stall(rank, arrived)
    found = job.spans[-1].attributes
    groups = map(json.loads, found[names.STALL_GROUPS])
    found[names.STALL_GROUPS] = [json.dumps({**g, "arrived": g["issued"]}) for g in groups]
    usual = {"operation": "all_reduce", "size": 4, "dtype": "float32", "device": True}
    found[names.STALL_IN_FLIGHT] = [json.dumps(usual | call) for call in calls]
    found[names.STALL_DEVICE] = "waiting" if calls else "idle"


def go_on_and_abort(job, rank):
    job.span("optimizer", rank, {names.STEP_NUMBER: 5})
    job.exit(rank, code=-6)


@pytest.mark.parametrize(
    "call",
    [{"group": "0", "sequence": 6}, {"operation": "recv", "group": "0", "sequence": 1, "peer": 1}],
    ids=["collective", "transfer"],
)
def test_a_waiter_whose_stream_the_abort_freed_did_not_go_on(call):
    job = Builder(2).train(5)
    stall_on_device(job, 0, {"0": 6}, call)
    stall_on_device(job, 1, {"0": 5})
    go_on_and_abort(job, 0)
    assert job.verdicts() == [("hang", [1], "not_arrived")]
    assert "then went on" not in str(job.report()["notes"])


def test_nor_did_one_that_waited_for_such_a_waiter():
    job = Builder(3).train(5)
    stall_on_device(job, 0, {"0": 5}, {"operation": "recv", "group": "0", "sequence": 1, "peer": 1})
    stall_on_device(job, 1, {"0": 5}, {"operation": "recv", "group": "0", "sequence": 1, "peer": 2})
    stall_on_device(job, 2, {"0": 5})
    go_on_and_abort(job, 0)
    go_on_and_abort(job, 1)
    assert job.verdicts() == [("hang", [2], "not_arrived")]


def test_a_waiter_whose_peer_did_arrive_is_blamed_for_its_own_abort():
    job = Builder(2).train(5)
    stall_on_device(job, 0, {"0": 6}, {"group": "0", "sequence": 6})
    stall_on_device(job, 1, {"0": 7}, {"group": "0", "sequence": 7})
    go_on_and_abort(job, 0)
    assert job.verdicts() == [("failure", [0], "killed")]


@pytest.mark.parametrize(
    ("steps", "reasons", "waits", "is_hung"),
    [
        (5, ("idle", "idle"), None, False),
        (5, ("idle", None), None, True),
        (5, ("idle", None), "broadcast", True),
        (0, ("idle", None), "broadcast", False),
        (0, ("idle", None), "barrier", True),
        (0, (None, "idle"), "broadcast", False),
        (0, (None, None), "broadcast", True),
    ],
)
def test_idle_ranks_are_hung_only_if_they_hold_training_up(steps, reasons, waits, is_hung):
    job = Builder(2).train(steps).stall(0, {"0": steps}, reason=reasons[0])
    calls = [("0", steps + 1)] * bool(waits)
    job.stall(1, {"0": steps + len(calls)}, *calls, reason=reasons[1], operation=waits)
    assert [each.kind for each in job.findings()] == ["hang"] * is_hung
