"""The docs' code runs, and so do the examples."""

import importlib.util
import re
import shlex
import shutil

import pytest

from tests.support.launching import ROOT, eventually, free_port, report
from tests.support.recorded import EARLIEST
from tests.support.stack import Stack

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES.remove(TUTORIAL := ROOT / "docs" / "tutorial.md")
NEEDS = {
    "torchtnt_unit": "torchtnt",
    "hugging_face_trainer": "transformers",
    "lightning_module": "lightning",
}
NEEDS["torchrec_pipeline"] = "torchrec"


def blocks(language):
    """Blocks marked `shell` need Docker, a cluster or a fresh clone, and are not run."""
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in PAGES
        for index, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_blocks_run(job, code):
    shutil.copytree(EARLIEST, job.folder / "torch-otel-runs")
    job.fork("-c", code).wait()


@pytest.mark.parametrize("code", blocks("sh"))
def test_sh_blocks_run(job, code):
    shutil.copy(ROOT / "examples" / "ddp.py", job.folder / "train.py")
    job.out = job.folder / "torch-otel-runs"
    shutil.copytree(EARLIEST, job.out)
    job.start("bash", "-euo", "pipefail", "-c", code, PET_MASTER_PORT=free_port()).wait()


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem
)
def test_examples_run_as_their_first_line_says(job, example):
    if not importlib.util.find_spec(NEEDS.get(example.stem, "torch")):
        pytest.skip(f"{NEEDS[example.stem]} is not installed")
    line = example.read_text().partition("\n")[0].strip('"').partition(": ")[2]
    job.out = job.folder / "torch-otel-runs"
    job.start(
        "bash",
        "-c",
        line.replace(example.name, shlex.quote(str(example))),
        PET_MASTER_PORT=free_port(),
    )
    assert ", 10 steps." in job.wait().output


def test_the_tutorial_leads_from_a_slow_job_to_a_quick_one(job):
    shutil.copytree(ROOT / "examples", job.folder / "examples")
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S))
    job.start("bash", "-euo", "pipefail", "-c", commands, PET_MASTER_PORT=free_port()).wait()
    before, after = (report(job.folder / name) for name in ("before", "after"))
    assert before["steps"] == after["steps"] == 60
    assert before["budget"]["parts"]["data"] > 60 * 0.04  # as long as its sleeps, at the least
    assert re.search(r"^Candidate \w+: world size 2", job.output, re.M), job.output


def test_the_tutorials_finding_reaches_jaeger(job, tmp_path_factory):
    """The servers are those of compose.yaml, with its files, but not in containers."""
    shutil.copytree(ROOT / "examples", job.folder / "examples")
    (command,) = re.findall(r"^OTEL_SERVICE_NAME=photos .*", TUTORIAL.read_text(), re.M)
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.start_jaeger()
        endpoint = stack.start_collector()["grpc"]
        stack.start_serve()
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "PET_MASTER_PORT": free_port()}

        def slow_input():
            found = stack.traces("photos").named("finding: bottleneck")
            return [span for span in found if span["finding.cause"] == "input"]

        with job.start("bash", "-c", f"exec env {command}", **settings):
            finding, *_ = eventually(slow_input)
        assert "train.py:21" in finding["finding.summary"]
        assert "num_workers" in finding["finding.advice"]
        assert {"step", "rank 0", "rank 1"} <= {span.name for span in stack.traces("photos").spans}
