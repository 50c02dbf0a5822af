"""Why real jobs hung or died, in their own code."""

import pytest

from tests.support.launching import in_process, report

# By case: its pattern, the ranks at fault, words of its summary, and the first one's line.
CASES = {
    "short_shard": ("uneven_data", [1], "ran out after 9 batches", "dist.barrier()"),
    "time_limit": ("left_early", [1], "left the loop after 7 steps", "dist.barrier()"),
    "trainer_stops": ("left_early", [1], "left the loop after 6 steps", None),
    "last_stage_converges": ("left_early", [1], "after 7 steps", "destroy_process_group"),
    "short_shard_on_a_gpu": ("uneven_data", [1], "ran out after 9 batches", None),
    "empty_batch": (
        "skipped_step",
        [1],
        "dropped a batch with no backward pass in step 6",
        None,
    ),
    "save_on_rank_0": ("one_sided_call", [0], "in a checkpoint", None),
    "lone_metric": ("one_sided_call", [1], "called broadcast", "dist.broadcast("),
    "layer_drop": (
        "diverged_model",
        [1],
        "where earlier steps had all_gather of layers.1",
        None,
    ),
    "groups_in_another_order": ("group_creation", [2], "call 1 of new_group", "dist.new_group("),
    "counts_devices": (
        "world_size",
        [2, 3],
        "wait for 4 ranks and the launcher started 2",
        None,
    ),
    "ring_of_receives": ("send_cycle", [0, 1, 2], "rank 0 receives from 2", "dist.recv("),
    "stuck_download": ("loader_worker", [1], "is stuck in download at", "time.sleep(3600)"),
    "killed_worker": ("loader_worker", [1], "died", None),
    "huge_tensor": ("out_of_memory", [1], "ran out of host memory", "torch.empty(1 << 50)"),
    "stuck_after_a_harmless_skip": (None, [1], "never arrived", "time.sleep(3600)"),
    "one_pass_more": ("uneven_microbatches", [1], "ran 3 microbatches in step 6", None),
    "one_pass_fewer": ("uneven_microbatches", [1], "ran 1 microbatch in step 6", None),
    "error_behind_a_barrier": ("hidden_error", [1], "base 10: 'n/a, token=***", "at_fault(lambda"),
    "stuck_in_a_retry": (None, [1], "never arrived", "time.sleep(3600)"),
    "busy_past_the_timeout": ("busy_past_timeout", [1], "was still working", "sum(word"),
    "stuck_past_the_timeout": (None, [1], "never arrived", "time.sleep(3600)"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_pattern_its_ranks_and_its_line_are_named(run_of, case):
    pattern, ranks, words, code = CASES[case]
    finding = report(run_of(case).out)["findings"][0]
    assert (finding["pattern"], finding["ranks"]) == (pattern, ranks), finding
    assert words in finding["summary"]
    if code:
        assert code in finding["where"][str(ranks[0])]["code"]
    assert "torch_otel" not in "".join(finding["stacks"].values())
    if case == "ring_of_receives":
        assert in_process("report", run_of(case).out).stdout.count("innermost call last") == 1
    if case == "lone_metric":
        assert "backward()" in finding["where"]["0"]["code"]


def test_an_abort_on_a_size_mismatch_shows_as_that_mismatch(run_of):
    finding = report(run_of("wrong_size").out)["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("mismatch", [1], "size")


def test_a_hang_that_holds_the_gil_is_named(run_of):
    (finding,) = report(run_of("holds_the_gil").out)["findings"]
    assert (finding["ranks"], "holds the GIL" in finding["summary"]) == ([1], True)


def test_a_rank_that_the_launcher_kills_is_not_blamed(run_of):
    (finding,) = report(run_of("stubborn_rank").out)["findings"]
    assert (finding["ranks"], "SIGABRT" in finding["summary"]) == ([1], True)
    assert "The launcher then stopped rank 0." in finding["evidence"]


def test_a_preemption_is_nobodys_fault(run_of):
    summary = report(run_of("preempted").out)
    assert [each for each in summary["findings"] if each["kind"] != "straggler"] == []
    assert summary["bottlenecks"] or summary["findings"] or "preemption" in summary["verdict"]
    assert summary["steps"] > 20


def test_a_restart_does_not_hide_the_crash(run_of):
    summary = report(run_of("restarted").out)
    (restart,) = summary["restarts"]
    assert (restart["steps"], restart["repeated_steps"], summary["steps"]) == (7, 3, 12)
    assert [(each["ranks"], each["error_type"]) for each in restart["findings"]] == [
        ([1], "ZeroDivisionError")
    ]
    assert summary["budget"]["restart"] == pytest.approx(restart["seconds"])
    assert summary["verdict"].startswith(
        "The job was restarted 1 time. Attempt 1 ended after 7 steps"
    )
