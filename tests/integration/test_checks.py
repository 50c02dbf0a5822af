"""Real jobs that train wrongly are found, and their healthy look-alikes are not."""

import json
import re

import pytest

from tests.support import gpu
from tests.support.launching import JOBS, Job, in_process, report
from torch_otel import load_report
from torch_otel.live import signals
from torch_otel.live.tracker import Tracker, Verdict
from torch_otel.report.sources import reader

SCENARIOS = re.findall(r"@scenario\ndef (\w+)", (JOBS / "checked_job.py").read_text())
WRONG = {
    "nan_on_one_rank": ("non_finite", [1], 5),
    "infinite_everywhere": ("non_finite", [0, 1], 4),
    "head_bypassed": ("unsynchronized", [0, 1], 0),
    "bypassed_after_evaluation": ("unsynchronized", [0, 1], 21),
    "never_syncs": ("unsynchronized", [0, 1], 0),
    "nan_in_one_of_two_losses": ("non_finite", [1], 6),
    "no_sampler_and_own_dropout": ("same_data", [0, 1], 1),
    "no_sampler": ("same_data", [0, 1], 1),
    "no_sampler_and_two_wrappers": ("same_data", [0, 1], 1),
    "one_seed_under_fsdp": ("same_data", [0, 1], 1),
    "no_sampler_and_no_wrapper": ("same_data", [0, 1], 1),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("checked")) as job:
        return job.ranks("checked_job.py", launcher=False).wait()


def faults(folder):
    return [(each["cause"], each["ranks"], each["step"]) for each in report(folder)["correctness"]]


@pytest.mark.parametrize("name", SCENARIOS)
def test_only_the_wrong_ones_are_found(checked, name):
    assert faults(checked.out / name) == ([WRONG[name]] if name in WRONG else [])


def test_results_are_those_of_the_bare_job(checked):
    for name in ("head_bypassed", "no_sampler"):
        assert checked.results(name) == checked.results(f"{name}.bare") != []


def test_a_nan_is_put_at_the_line_that_made_the_loss_and_leads_everywhere(checked):
    found = load_report(checked.out / "nan_on_one_rank")
    (fault,) = found.correctness
    assert fault.where.code.endswith("# divides by zero")
    assert found.verdict == fault.summary
    assert fault.advice in str(found)
    assert "correctness" in found.to_html()
    assert "NaN" in in_process("watch", "--once", checked.out / "nan_on_one_rank").stdout


def test_the_advice_fits_how_the_reduction_was_lost(checked):
    assert ".module" in report(checked.out / "head_bypassed")["correctness"][0]["advice"]
    assert "no_sync" in report(checked.out / "never_syncs")["correctness"][0]["advice"]


def test_a_skipped_step_gets_a_note(checked):
    notes = report(checked.out / "scaler_skips")["notes"]
    assert any("step 7" in note and "Training went on" in note for note in notes)


@pytest.mark.parametrize(
    ("kind", "status"), [("correctness", 1), ("same_data", 1), ("any", 1), ("non_finite", 0)]
)
def test_fail_on_takes_the_kind_and_its_causes(checked, kind, status):
    assert in_process("report", "--fail-on", kind, checked.out / "no_sampler").returncode == status


def test_a_fault_goes_out_as_a_finding(checked):
    verdict = Verdict.of(reader.load(str(checked.out / "head_bypassed")), 0)
    opened = Tracker().update(verdict, 0)[0]
    span = signals.span(opened, 10**18)
    assert (span.name, span.status.is_ok) == ("finding: correctness", False)
    assert span.attributes["pytorch.finding.cause"] == "unsynchronized"
    assert verdict.card["state"] == "ended"


def digests(folder):
    return [
        each[:2] for each in reader.load(str(folder)).run.ranks[0].entries("inputs")[0]["digests"]
    ]


def test_equal_batches_have_other_digests_in_another_run(checked):
    first, second = (digests(checked.out / name) for name in ("accumulates", "accumulates_again"))
    assert dict(first).keys() == dict(second).keys()
    assert not {*dict(first).values()} & {*dict(second).values()}


LONE_LOSS = """
import torch
weight = torch.nn.Parameter(torch.tensor(0.0))
optimizer = torch.optim.SGD([weight], lr=0)
for _ in range(3):
    (weight + 1234.5).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("checks", "leaves"), [("on", False), ("values", True)])
def test_the_loss_leaves_only_on_request(job, checks, leaves):
    job.fork("-c", LONE_LOSS, instrument=True, checks=checks).wait()
    assert any("1234.5" in p.read_text() for p in job.out.rglob("*.metrics.*")) == leaves


@pytest.mark.parametrize("checks", ["on", "off"])
def test_on_a_gpu_they_wait_for_nothing(job, checks):
    job.ranks("checked_gpu_job.py", checks, launcher=False, **gpu.for_ranks()).wait()
    assert not any(job.results("host_waits"))
    wrong = [("non_finite", [1], 15), ("same_data", [0, 1], 1)]
    assert faults(job.out) == wrong * (checks == "on"), json.dumps(report(job.out)["notes"])
