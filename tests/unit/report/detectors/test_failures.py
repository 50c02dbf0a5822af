"""The four rules whose findings are failures, and their order."""

import pytest

from tests.support.building import SIDE_THREAD, Builder, slow
from torch_otel.model import names


def broken(thread=()):
    """Rank 0's connection to rank 1 broke in step 5."""
    return Builder(2).train(5).call(0, 6, error="Connection closed by peer", more=thread)


def test_the_rank_that_raised_is_named_and_not_the_peer_that_it_took_with_it():
    (finding,) = broken().exit(0, "RuntimeError").exit(1, "ValueError").findings()
    assert finding.summary == "Rank 1 (on node1) failed first in step 5: ValueError: planted"
    assert finding.evidence[0] == "Collectives then failed on rank 0, as a result."


def test_the_earlier_step_is_first_whatever_the_clocks_say():
    job = Builder(2).train(5).step(0)
    job.now[1] += 1000
    assert job.exit(0, "OSError").exit(1, "ValueError").verdicts() == [
        ("failure", [1], "exception")
    ]


def test_ranks_that_raised_the_same_thing_in_one_step_share_the_fault_though_their_counts_differ():
    job = Builder(2).step(0).step(0).train(5)
    (finding,) = job.exit(0, "ValueError").exit(1, "ValueError").findings()
    assert (finding.ranks, finding.step) == ([0, 1], 5)


@pytest.mark.parametrize(
    ("code", "cause", "said"),
    [(-9, "killed", "by SIGKILL."), (-99, "killed", "by signal 99."), (3, "exited", "status 3.")],
)
def test_the_launchers_word_is_taken(code, cause, said):
    (finding,) = broken().exit(0, code=1).exit(1, code=code).findings()
    assert (finding.ranks, finding.cause) == ([1], cause)
    assert finding.summary.endswith(said)


def test_a_rank_that_said_nothing_vanished_and_one_that_said_goodbye_left_early():
    assert broken().verdicts() == [("failure", [1], "vanished")]
    assert broken().exit(1).verdicts() == [("failure", [1], "exited")]


def test_a_side_threads_broken_connection_blames_nobody_and_excuses_nobody():
    assert broken(SIDE_THREAD).exit(0).exit(1).verdicts() == []
    assert broken(SIDE_THREAD).exit(0, "ValueError").exit(1).verdicts() == [
        ("failure", [0], "exception")
    ]


@pytest.mark.parametrize(
    ("error", "found"), [("DistStoreError", True), ("KeyboardInterrupt", False)]
)
def test_a_consequence_is_reported_for_want_of_a_cause_but_ctrl_c_is_not(error, found):
    assert Builder(2).exit(0, error).exit(1).verdicts() == [("failure", [0], "exception")] * found


def test_why_it_stopped_comes_before_why_it_was_slow():
    job = Builder(2).train(20, slow(0, data=0.05)).exit(1, "ValueError")
    assert job.verdicts() == [("failure", [1], "exception"), ("straggler", [0], "data")]


def killed(**more):
    built = Builder(2).train(10)
    return built.span(names.RANK_EXIT, 1, {names.EXIT_CODE: -9, **more}, error="exit code -9")


def test_the_cgroups_count_says_whether_a_sigkill_was_for_memory():
    (counted,) = killed(**{names.OOM_KILLS: 1}).findings()
    assert (counted.pattern, counted.ranks) == ("out_of_memory", [1])
    (not_counted,) = killed(**{names.OOM_KILLS: 0}).findings()
    assert (not_counted.pattern, "scheduler" in not_counted.advice) == (None, True)


def test_after_a_signal_from_outside_no_death_is_a_fault():
    built = killed().span(names.RANK_EXIT, 0, {names.EXIT_CODE: -15, names.STOPPED_BY: "signal"})
    assert built.findings() == []
    assert "preemption" in built.report()["verdict"]


def test_a_crash_that_made_the_scheduler_signal_the_other_nodes_is_still_the_fault():
    built = killed()
    built.now[0] += 5
    built.span(names.RANK_EXIT, 0, {names.EXIT_CODE: -15, names.STOPPED_BY: "signal"})
    assert built.verdicts() == [("failure", [1], "killed")]


@pytest.mark.parametrize(("limit", "pattern"), [(2**32, "out_of_memory"), (2**44, None)])
def test_growth_explains_a_sigkill_only_if_the_limit_was_near(limit, pattern):
    built = Builder(2)
    built.notes = lambda step, rank: {
        names.MEMORY + "usage.process": step << 24,
        names.MEMORY + "limit.process": limit,
    }
    built.train(30).span(names.RANK_EXIT, 1, {names.EXIT_CODE: -9}, error="exit code -9")
    assert built.findings()[0].pattern == pattern


@pytest.mark.parametrize("how", ["is killed by signal: Killed.", "exited unexpectedly"])
def test_a_workers_death_is_its_ranks_own_though_it_surfaces_in_a_collective(how):
    died = f"DataLoader worker (pid 7) {how}"
    job = Builder(2).train(5).call(1, 6, error=died).exit(1, "RuntimeError", message=died)
    (finding,) = job.call(0, 6, error="Connection closed").exit(0, "RuntimeError").findings()
    assert (finding.ranks, finding.pattern) == ([1], "loader_worker")


@pytest.mark.parametrize(
    ("error", "functions", "pattern"),
    [
        ("ConnectionResetError", ["_try_get_data", "rebuild_storage_fd"], "loader_worker"),
        ("EOFError", ["_try_get_data", "rebuild_storage_fd"], "loader_worker"),
        ("OSError", ["_try_get_data", "rebuild_storage_fd"], None),  # too many open files
        ("ConnectionResetError", ["_next_data", "download"], None),
    ],
)
def test_a_worker_that_hangs_up_while_it_hands_over_a_batch_has_died(error, functions, pattern):
    job = Builder(2).train(5).exit(1, error)
    stack = "".join(f'  File "loading.py", line 1, in {name}\n' for name in functions)
    attribute = {"key": "exception.stacktrace", "value": {"stringValue": stack}}
    job.spans[-1].events.append({"attributes": [attribute]})
    (finding,) = job.call(0, 6, error="Connection closed").exit(0, "RuntimeError").findings()
    assert (finding.ranks, finding.pattern) == ([1], pattern)
