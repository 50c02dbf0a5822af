"""Puts a straggler down to TorchRec's plan, where that gave it the most work."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import plan


def is_the_cause(analysis: Analysis, rank: int, phase: str) -> bool:
    load = plan.heaviest(analysis.run) if phase in ("forward", "backward") else None
    return bool(load and load.rank == rank and load.over_mean >= thresholds.LOPSIDED_PLAN)


def explain(analysis: Analysis, straggler: Finding) -> Finding:
    load = plan.heaviest(analysis.run)
    if not (load and is_the_cause(analysis, straggler.ranks[0], straggler.cause)):
        return straggler
    tables = load.tables[: words.FEW]
    listed = ", ".join(f"{name} ({words.seconds(seconds)})" for name, seconds in tables)
    straggler.summary = f"{straggler.summary[:-1]}, and the sharding plan is the cause."
    straggler.evidence.insert(
        0,
        f"The plan gave it the most work: an estimated {words.seconds(load.seconds)} a step, "
        f"{load.over_mean:.1f} times the mean."
        + (f" Its heaviest tables are {listed}." if listed else ""),
    )
    straggler.advice = (
        "Let the planner split those tables between ranks, by allowing row-wise or column-wise "
        "sharding in their constraints, and give it their true pooling factors."
    )
    straggler.details["tables"] = [name for name, _ in tables]
    return straggler
