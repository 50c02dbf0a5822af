"""A job records all that it can observe, bare and instrumented. docs/safety.md lists what may differ."""

import sys

import pytest

from tests.support.launching import JOBS, TORCH_OTEL, Job, free_port

WORDS = ["--config", "a.yaml", "--ver", "--h", "--", "--out=a b", "", "-m"]


def observe(job, *before, flags=(), **settings):
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 1, "RANK": 0}
    command = *before, sys.executable, JOBS / "observant_job.py", *flags, *WORDS
    (seen,) = job.start(*command, **world, **settings).wait().results("seen")
    return seen


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("bare")) as job:
        return observe(job)


def test_the_job_observes_plenty(bare):
    assert bare["arguments"] == ["a.yaml", WORDS[2:]]
    assert [message for message, *_ in bare["warnings"]].count("in every step") == 1
    kinds = {each.replace(".", " ").split()[0] for each in bare["ran"]}
    assert kinds >= {"Augmented", "Noted", "Model", "function", "operator"}


@pytest.mark.parametrize(
    ("before", "flags", "tap"),
    [((TORCH_OTEL, "run", "--"), (), "auto"), ((), ("--instrument",), "dispatcher")],
    ids=["run", "instrument"],
)
def test_it_observes_the_same_with_us(job, bare, before, flags, tap):
    seen = observe(job, *before, flags=flags, tap=tap)
    for key in bare:
        assert seen[key] == bare[key], key
    assert job.telemetry.step_values("step.items.samples")[:12] == [2] * 12
    assert ("world size 1, 12 steps." in job.output) == bool(before)
