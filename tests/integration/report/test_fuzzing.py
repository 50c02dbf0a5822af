"""Damaged runs give a result or a clear refusal. TORCH_OTEL_SEEDS=1-2000 tries more of them."""

import os
import sys

import pytest

from tests.support import other_tools
from tests.support.launching import JOBS
from tests.support.recorded import FIXTURES

SEEDS = os.environ.get("TORCH_OTEL_SEEDS", "1-40").split("-")


@pytest.mark.parametrize("name", ["earliest", "pipeline", "simulated-gpu", "hang"])
def test_a_damaged_run_gives_a_result_or_a_refusal(job, name):
    job.start(sys.executable, JOBS / "fuzzing_job.py", FIXTURES / "format-1" / name, *SEEDS)
    (outcomes,) = job.wait(seconds=3600).results("outcomes")
    print(outcomes)
    assert set(outcomes) == {"results", "refusals"}, job.output


@pytest.mark.parametrize("kind", ["dumps", "traces"])
def test_another_tools_damaged_files_give_a_result_or_a_refusal(job, kind):
    (folder := job.folder / kind).mkdir()
    if kind == "traces":
        (folder / "rank0.json").write_bytes(other_tools.trace(steps=2))
    else:
        waiting = [other_tools.entry("recv 0<-1", 2), other_tools.entry("all_reduce", 3)]
        other_tools.write_dumps(folder, {0: other_tools.done(1, 2) + waiting}, {"0": [0, 1]})
    job.start(sys.executable, JOBS / "fuzzing_job.py", folder, SEEDS[0], 8 * int(SEEDS[1]))
    assert set(job.wait(seconds=3600).results("outcomes")[0]) == {"results", "refusals"}, job.output
