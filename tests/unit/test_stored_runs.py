"""Run folders that released versions wrote open whole, and get the verdict that they got then.

Never rewrite one of them. tests/fixtures/README.md says where each came from.
"""

import json

import pytest

import torch_otel
from tests.support.recorded import FIXTURES

STORED = sorted(path for path in FIXTURES.glob("format-*/*") if path.is_dir())

each_stored_run = pytest.mark.parametrize(
    "folder", STORED, ids=lambda path: f"{path.parent.name}/{path.name}"
)


def then_and_now(folder):
    stored = FIXTURES / f"{folder.parent.name}-reports" / f"{folder.name}.json"
    return json.loads(stored.read_text()), torch_otel.load_report(folder).to_dict()


def judgement(summary):
    """What a report concludes, without its wording."""

    def findings(listed):
        keys = "kind", "ranks", "hosts", "cause", "pattern", "where"
        return [[finding.get(key) for key in keys] for finding in listed]

    return {
        **{key: summary[key] for key in ("run_id", "world_size", "steps", "layout")},
        "findings": findings(summary["findings"]),
        "bottlenecks": [(each["cause"], each["ranks"]) for each in summary["bottlenecks"]],
        "restarts": [(each["steps"], findings(each["findings"])) for each in summary["restarts"]],
    }


def figures(summary):
    budget = summary["budget"] or {"parts": {}}
    found = {
        **budget["parts"],
        "wall": budget.get("wall"),
        **{unit: each["per_second"] for unit, each in summary["throughput"].items()},
        **{each["kind"]: each.get("seconds_per_step") for each in summary["findings"]},
        **{each["cause"]: each["share"] for each in summary["bottlenecks"]},
    }
    return {key: value for key, value in found.items() if value is not None}


def test_there_is_a_run_of_each_kind():
    kinds = {"healthy", "straggler", "hang", "restart", "pipeline", "simulated-gpu"}
    assert {folder.name for folder in STORED} >= kinds


@each_stored_run
def test_it_gets_the_same_verdict(folder):
    then, now = then_and_now(folder)
    assert judgement(now) == judgement(then)


@each_stored_run
def test_it_gets_the_same_figures(folder):
    then, now = map(figures, then_and_now(folder))
    assert {key: now[key] for key in then} == pytest.approx(then, rel=0.02, abs=1e-3)


@each_stored_run
def test_every_span_is_read(folder):
    written = sum(
        path.read_text().count('"startTimeUnixNano"') for path in folder.rglob("*.traces.*")
    )
    newest = torch_otel.load_report(folder).to_dict()
    others = [torch_otel.load_report(folder, run=run).to_dict() for run in newest["other_runs"]]
    assert sum(each["spans"] for each in (newest, *others)) == written
    assert newest["coverage"]["missing"] == []
    assert newest["missing_ranks"] == []
