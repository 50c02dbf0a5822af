"""Times that real ranks measure, against what was planted in them or their own stopwatches."""

import os
import re
import signal
import time

import pytest

from tests.support.launching import eventually, report

DELAY = 0.2


def test_the_delay_is_in_rank_ones_data_phase_alone(run_of):
    slow_data = run_of("slow_data")

    def typical(name, rank):
        return sorted(span.seconds for span in slow_data.telemetry.named(name, rank=rank))[6]

    assert typical("data", 1) >= DELAY
    assert all(typical(name, 1) < DELAY / 2 for name in ("forward", "backward", "optimizer"))
    assert typical("data", 0) < DELAY / 2 < typical("backward", 0)
    exposed = "step.communication.exposed.duration"
    waiting, late = (
        sorted(slow_data.telemetry.steps(rank), key=lambda step: step[exposed])[6]
        for rank in (0, 1)
    )
    assert late[exposed] < DELAY / 2
    assert DELAY / 2 < waiting[exposed] <= waiting["step.communication.duration"]


def test_the_metric_has_the_stopwatchs_seconds(run_of):
    trials = run_of("waste")
    telemetry, stopwatch = trials.read("slow_disk"), trials.results("slow_disk")[0]
    assert telemetry.total("pytorch.training.time", rank=0, activity="checkpoint") == (
        pytest.approx(stopwatch["checkpoint"], rel=0.1)
    )


def test_a_kill_loses_at_most_five_seconds(job):
    job.ranks("faulty_job.py", "--steps", 10_000, "--work", 0.05, ranks=1, trace_every=1)
    eventually(lambda: len(job.read().named("step")) > 60)
    killed_at = time.time_ns()
    os.kill(job.processes[0].pid, signal.SIGKILL)
    job.wait(succeeds=False)
    assert killed_at - job.telemetry.named("step")[-1].end < 5e9


def test_a_preemption_loses_only_the_last_figures(run_of):
    job = run_of("preempted")
    taken = 1 + max(map(int, re.findall(r"^step (\d+)$", job.output, re.MULTILINE)))
    assert report(job.out)["steps"] > taken - 5 / 0.05
    assert job.telemetry.count("pytorch.step.duration", rank=0) > 2
