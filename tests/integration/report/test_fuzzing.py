"""Damaged runs give a result or a clear refusal. TORCH_OTEL_SEEDS=1-2000 tries more of them."""

import os
import sys

import pytest

from tests.support.launching import JOBS
from tests.support.recorded import FIXTURES

SEEDS = os.environ.get("TORCH_OTEL_SEEDS", "1-40").split("-")


@pytest.mark.parametrize("name", ["earliest", "pipeline", "simulated-gpu", "hang"])
def test_a_damaged_run_gives_a_result_or_a_refusal(job, name):
    job.start(sys.executable, JOBS / "fuzzing_job.py", FIXTURES / "format-1" / name, *SEEDS)
    (outcomes,) = job.wait(seconds=3600).results("outcomes")
    print(outcomes)
    assert set(outcomes) == {"results", "refusals"}, job.output
