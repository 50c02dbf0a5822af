"""Damaged runs give a result or a clear refusal. TORCH_OTEL_SEEDS=1-2000 tries more of them."""

import os
import sys

import pytest

from tests.support.launching import JOBS, ROOT, Job

SEEDS = os.environ.get("TORCH_OTEL_SEEDS", "1-40").split("-")
RUNS = {
    "pipeline": ("parallel_job.py", "--layout", "pipeline", "--steps", 8, "--microbatches", 2),
    "straggler": ("parallel_job.py", "--layout", "fsdp", "--fault", "slow", "--steps", 10),
    "hang": ("parallel_job.py", "--fault", "stuck-host", "--timeout", 4),
}


def folder_of(name, tmp_path):
    if name == "format-1":
        return ROOT / "tests" / "fixtures" / name / "earliest"
    with Job(tmp_path / "run") as job:
        job.ranks(*RUNS[name], trace_first=4, stall_timeout=1).processes[0].wait(120)
        if name != "hang":
            job.wait()
        return job.out


@pytest.mark.parametrize("name", ["format-1", *RUNS])
def test_a_damaged_run_gives_a_result_or_a_refusal(job, tmp_path, name):
    job.start(sys.executable, JOBS / "fuzzing_job.py", folder_of(name, tmp_path), *SEEDS)
    (outcomes,) = job.wait(seconds=3600).results("outcomes")
    print(outcomes)
    assert set(outcomes) == {"results", "refusals"}, job.output
