"""Why real jobs hung or died, in their own code."""

import importlib.util
import re
import signal
import subprocess
import time

import pytest

from tests.support import gpu
from tests.support.launching import (
    JOBS,
    LAUNCHER,
    TO_FILES,
    TORCH_OTEL,
    command,
    eventually,
    report,
    torchrun,
)

# By case: the world size, its pattern, the ranks at fault, words of its summary, and the first one's line.
CASES = {
    "short_shard": (2, "uneven_data", [1], "ran out after 9 batches", "dist.barrier()"),
    "time_limit": (2, "left_early", [1], "left the loop after 7 steps", "dist.barrier()"),
    "trainer_stops": (2, "left_early", [1], "left the loop after 6 steps", None),
    "last_stage_converges": (2, "left_early", [1], "after 7 steps", "destroy_process_group"),
    "short_shard_on_a_gpu": (2, "uneven_data", [1], "ran out after 9 batches", None),
    "empty_batch": (
        2,
        "skipped_step",
        [1],
        "dropped a batch with no backward pass in step 6",
        None,
    ),
    "save_on_rank_0": (2, "one_sided_call", [0], "in a checkpoint", None),
    "lone_metric": (2, "one_sided_call", [1], "called broadcast", "dist.broadcast("),
    "layer_drop": (
        2,
        "diverged_model",
        [1],
        "where earlier steps had all_gather of layers.1",
        None,
    ),
    "groups_in_another_order": (3, "group_creation", [2], "call 1 of new_group", "dist.new_group("),
    "counts_devices": (
        2,
        "world_size",
        [2, 3],
        "wait for 4 ranks and the launcher started 2",
        None,
    ),
    "ring_of_receives": (3, "send_cycle", [0, 1, 2], "rank 0 receives from 2", "dist.recv("),
    "stuck_download": (2, "loader_worker", [1], "is stuck in download at", "time.sleep(3600)"),
    "killed_worker": (2, "loader_worker", [1], "died", None),
    "huge_tensor": (2, "out_of_memory", [1], "ran out of host memory", "torch.empty(1 << 50)"),
    "stuck_after_a_harmless_skip": (2, None, [1], "never arrived", "time.sleep(3600)"),
}
ABORTED_BY_GLOO = ("trainer_stops", "save_on_rank_0")
"""Their sizes differ, and then only a launcher can speak for a rank."""


def has_stopped(job):
    """Every rank has ended, or stalled after its last step."""
    telemetry = job.read()

    def is_over(rank, process):
        stalls, lanes = telemetry.named("stall", rank=rank), telemetry.steps(rank)
        went_on = max((lane.end for lane in lanes if not lane.get("step.partial")), default=0)
        return process.poll() is not None or any(s.end > went_on and s.seconds > 3 for s in stalls)

    return all(is_over(rank, process) for rank, process in enumerate(job.processes))


@pytest.mark.parametrize("case", CASES)
def test_the_pattern_its_ranks_and_its_line_are_named(job, case):
    size, pattern, ranks, words, code = CASES[case]
    if case == "trainer_stops" and importlib.util.find_spec("transformers") is None:
        pytest.skip("transformers is not installed")
    if case in ABORTED_BY_GLOO:
        job.launch("parting_job.py", case, ranks=size).wait(succeeds=False)
    else:
        job.ranks(
            "parting_job.py",
            case,
            ranks=size,
            stall_timeout=3,
            **(gpu.simulated() if "gpu" in case else {}),
        )
        eventually(lambda: has_stopped(job), 120)
    finding = report(job.out)["findings"][0]
    assert (finding["pattern"], finding["ranks"]) == (pattern, ranks), finding
    assert words in finding["summary"]
    if code:
        assert code in finding["where"][str(ranks[0])]["code"]
    assert "torch_otel" not in "".join(finding["stacks"].values())
    if case == "ring_of_receives":
        assert command("report", job.out).stdout.count("innermost call last") == 1
    if case == "lone_metric":
        assert "backward()" in finding["where"]["0"]["code"]


def test_an_abort_on_a_size_mismatch_shows_as_that_mismatch(job):
    job.launch("parting_job.py", "wrong_size").wait(succeeds=False)
    finding = report(job.out)["findings"][0]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("mismatch", [1], "size")


def test_run_tells_once_of_a_hang_that_holds_the_gil_while_it_lasts(job):
    job.start(
        TORCH_OTEL,
        "run",
        "--",
        *torchrun(),
        JOBS / "parting_job.py",
        "holds_the_gil",
        stall_timeout=3,
    )
    eventually(lambda: "still running" in job.output, 120)
    eventually(lambda: len(job.read().named("stall", rank=0, step=7)) >= 2, 120)
    time.sleep(5)  # in which a second verdict would come
    assert job.output.count("Rank 1 (on ") == 1
    (finding,) = report(job.out)["findings"]
    assert (finding["ranks"], "holds the GIL" in finding["summary"]) == ([1], True)


def test_a_rank_that_the_launcher_kills_is_not_blamed(job):
    if "--shutdown-timeout" not in subprocess.getoutput(f"{torchrun()[0]} --help"):
        pytest.skip("this torchrun waits 30 s before it kills")
    script = JOBS / "parting_job.py", "aborts_beside_a_stubborn_rank"
    job.start(LAUNCHER, *torchrun(), "--shutdown-timeout", 1, *script, **TO_FILES).wait(
        succeeds=False
    )
    (finding,) = report(job.out)["findings"]
    assert (finding["ranks"], "SIGABRT" in finding["summary"]) == ([1], True)
    assert "The launcher then stopped rank 0." in finding["evidence"]


def test_a_preemption_is_nobodys_fault_and_loses_only_the_last_figures(job):
    job.launch("parting_job.py", "trains_on", trace_first=2, trace_every=0)
    eventually(lambda: len(job.read().named("progress", rank=1)) >= 2, 120)
    job.processes[0].send_signal(signal.SIGTERM)
    summary = report(job.wait(succeeds=False).out)
    assert [each for each in summary["findings"] if each["kind"] != "straggler"] == []
    assert summary["bottlenecks"] or summary["findings"] or "preemption" in summary["verdict"]
    taken = 1 + max(map(int, re.findall(r"^step (\d+)$", job.output, re.MULTILINE)))
    assert 20 < summary["steps"] > taken - 5 / 0.05
    assert job.telemetry.count("pytorch.step.duration", rank=0) > 2


def test_a_restart_does_not_hide_the_crash(job):
    words = *torchrun(), "--max-restarts", 1, JOBS / "parting_job.py", "crashes_once"
    output = job.start(TORCH_OTEL, "run", "--", *words).wait().output
    summary = report(job.out)
    (restart,) = summary["restarts"]
    assert (restart["steps"], restart["repeated_steps"], summary["steps"]) == (7, 3, 12)
    assert [(each["ranks"], each["error_type"]) for each in restart["findings"]] == [
        ([1], "ZeroDivisionError")
    ]
    assert summary["budget"]["restart"] == pytest.approx(restart["seconds"])
    assert summary["verdict"].startswith(
        "The job was restarted 1 time. Attempt 1 ended after 7 steps"
    )
    assert summary["verdict"] in output
