"""A third party's instrumentor, installed as a package."""

import subprocess
import sys

import pytest

from tests.support.launching import JOBS, LAUNCHER, ROOT, SCRIPTS, TO_FILES, report

EXAMPLE = ROOT / "examples" / "third_party"
PROGRAM = """
import minitrain, torch_otel
bare = dict(vars(minitrain.Trainer))
torch_otel.instrument()
minitrain.Trainer(0.5).fit()
torch_otel.uninstrument()
assert dict(vars(minitrain.Trainer)) == bare
minitrain.Trainer(0.25).fit()
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    words = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([SCRIPTS / "uv", *words, "--target", target, EXAMPLE], check=True)
    return {"PYTHONPATH": f"{target}:{JOBS}"}


def test_the_example_is_short():
    assert len((EXAMPLE / "otel_minitrain.py").read_text().splitlines()) < 40


@pytest.mark.parametrize("launcher", [False, True])
def test_it_is_started_and_stopped_with_ours(job, installed, launcher):
    if launcher:
        code = "import minitrain; minitrain.Trainer(0.5).fit()"
        job.start(LAUNCHER, sys.executable, "-c", code, **installed, **TO_FILES)
    else:
        job.fork("-c", PROGRAM, **installed)
    telemetry = job.wait().telemetry
    telemetry.assert_whole()
    assert telemetry.one("minitrain.init")["minitrain.rate"] == 0.5
    assert telemetry.step_values("step.items.samples") == [5, 5, 5]
    phases = telemetry.children(telemetry.steps()[2])
    assert [phase.name for phase in phases] == ["data", "reward", "forward", "backward"]
    assert phases[0].seconds >= 0.02
    assert telemetry.count("pytorch.step.phase.duration", phase="reward") == 3
    assert telemetry.total("minitrain.rate") == 0.5
    assert report(job.out)["steps"] == 3


def test_it_can_be_disabled_by_name(job, installed):
    job.fork("-c", PROGRAM, OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="minitrain", **installed).wait()
    assert (job.telemetry.named("minitrain.init"), len(job.telemetry.named("step"))) == ([], 3)


def test_one_that_cannot_be_loaded_costs_a_warning(job, installed):
    (job.folder / "otel_minitrain.py").write_text("raise ImportError('planted')")
    job.fork("-c", PROGRAM, **installed).wait()
    assert "the instrumentor minitrain is left out: ImportError('planted')" in job.output
    assert len(job.telemetry.named("step")) == 3
