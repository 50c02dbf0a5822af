"""Random programs give the bare run's results, and we count their calls as torch does."""

import functools
import os

import pytest

from tests.support.launching import Job

SEEDS = os.environ.get("TORCH_OTEL_SEEDS", "1-12").split("-")


def run(job, tap):
    return job.ranks("random_programs_job.py", tap, *SEEDS, ranks=3, launcher=False).wait(
        seconds=900
    )


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("bare")) as job:
        return run(job, "bare")


@pytest.fixture(scope="module")
def instrumented(tmp_path_factory, tap):
    with Job(tmp_path_factory.mktemp(tap)) as job:
        return run(job, tap)


def test_results_and_sequence_numbers_are_those_of_the_bare_run(bare, instrumented):
    assert len(bare.results("digest")) == 3 * (int(SEEDS[1]) - int(SEEDS[0]) + 1)
    assert instrumented.results("digest") == bare.results("digest")
    assert instrumented.results("counts") == bare.results("counts")


def test_our_counts_are_torchs_sequence_numbers(instrumented):
    compared, read = 0, functools.cache(instrumented.read)
    for run_id, rank, counts in instrumented.results("counts"):
        telemetry = read(run_id)
        for group, count in counts.items():
            calls, refused = (
                telemetry.total(f"pytorch.collective.{name}", rank=rank, group=group)
                for name in ("calls", "errors")
            )
            assert calls - refused == count, f"run {run_id}, rank {rank}, group {group}"
            compared += count
    assert compared > 500
