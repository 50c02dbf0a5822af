"""The whole report as plain data: what `--json` prints, and what the text and the page show."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_otel.report import rules
from torch_otel.report.analysis import Analysis, collectives, plan, step_time, throughput
from torch_otel.report.load.attempts import Loaded
from torch_otel.report.rules import verdict
from torch_otel.report.rules.finding import Finding

Json = dict[str, Any]


def summarize(analysis: Analysis, loaded: Loaded) -> Json:
    run = loaded.run
    findings, planned = rules.diagnose(analysis), plan.summarize(run)
    return {
        "run_id": run.run_id,
        "attempt_id": run.attempt_id,
        "world_size": run.world_size,
        "steps": analysis.steps,
        "spans": run.spans,
        "verdict": _lead(findings, planned) or verdict.without_findings(analysis, loaded),
        "findings": [_flat(finding) for finding in findings],
        "missing_ranks": run.missing_ranks,
        "other_runs": loaded.others,
        "notes": verdict.notes(analysis, loaded),
        "ranks": step_time.summarize(run),
        "throughput": throughput.summarize(run),
        "collectives": collectives.summarize(run),
        "torchrec": planned,
    }


def _flat(finding: Finding) -> Json:
    fields = dataclasses.asdict(finding)
    details = fields.pop("details")
    return {**fields, **details}


def _lead(findings: list[Finding], planned: Json | None) -> str | None:
    if findings:
        return findings[0].summary
    if planned and planned["failure"]:
        return str(planned["failure"][0])
    return None
