"""Torch's own distributed tests end the same way with us as without. `make test-torch` runs them all."""

import os
from collections import Counter

import pytest

from tests.support.launching import JOBS, Job

STRIDE = 1 if os.environ.get("TORCH_OTEL_TORCH_SUITE") == "all" else 12


def outcomes(job, tap):
    job.fork(JOBS / "torch_suite_job.py", tap, STRIDE).wait(seconds=3600)
    (found,) = job.results("outcomes")
    print(f"\n{tap}: {dict(Counter(found.values()))}")
    return found


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("bare")) as job:
        return outcomes(job, "bare")


def test_every_outcome_is_that_of_the_bare_run(job, bare, tap):
    assert outcomes(job, tap) == bare, job.output
    passed = [name for name, outcome in bare.items() if outcome == "passed"]
    assert len(passed) >= 60 / STRIDE
    assert [name for name in passed if not job.read(name).named("init_process_group")] == []
    assert job.telemetry.total("pytorch.collective.calls") > len(passed)
