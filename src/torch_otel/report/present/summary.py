"""The whole report as plain data: what `--json` prints, and what the text and the page show."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch_otel.report import detectors, words
from torch_otel.report.detectors import correctness, restarts, verdict
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.detectors.stragglers import outliers
from torch_otel.report.facts import Analysis, collectives, places, profiles
from torch_otel.report.facts.layout import plan
from torch_otel.report.facts.replay import gains
from torch_otel.report.facts.replay.what_if import Replay
from torch_otel.report.facts.steps import budget, coverage, step_time, throughput
from torch_otel.report.sources.attempts import Loaded

Json = dict[str, Any]
_INSIDE_COMPUTE: tuple[str, ...] = (
    "host_bound",
    "oversubscription",
    "cpu_contention",
    "slowdown",
    "memory_growth",
)
_INSIDE_COMPUTE += ("debug_setting", "host_sync", "startup")


class Diagnosis(NamedTuple):
    """The parts of the report that have types of their own."""

    findings: list[Finding]
    bottlenecks: list[Bottleneck]
    budget: budget.Budget | None
    correctness: list[correctness.Fault]


def diagnose(analysis: Analysis, loaded: Loaded) -> Diagnosis:
    findings = detectors.diagnose(analysis)
    bottlenecks = detectors.bottlenecks(analysis, findings)
    is_hung = any(each.kind in ("hang", "mismatch") for each in findings)
    spent = budget.of(analysis, loaded.earlier, is_hung=is_hung)
    return Diagnosis(findings, bottlenecks, spent, correctness.find(analysis))


def headline(analysis: Analysis, loaded: Loaded, diagnosis: Diagnosis | None = None) -> Json:
    """The verdict and what it rests on, without the tables' figures."""
    run, planned = loaded.run, plan.summarize(loaded.run)
    findings, bottlenecks, spent, faults = diagnosis or diagnose(analysis, loaded)
    lead = _lead(findings, bottlenecks, planned, spent)
    earlier = restarts.of(loaded)
    crashed = [(number, each) for number, each in enumerate(earlier, 1) if each.findings]
    if crashed and all(each.kind == "straggler" for each in findings):
        lead = f"The job was restarted {words.count(len(earlier), 'time')}. {crashed[-1][1].sentence(crashed[-1][0])}"
    if (
        faults
    ):  # it spoils the whole run, but whoever reads this must also hear that the job is down
        stopped = [each.summary for each in findings if each.kind != "straggler"]
        lead = " ".join([faults[0].summary, *stopped[:1]])
    return {
        "run_id": run.run_id,
        "attempt_id": run.attempt_id,
        "job": dict(run.job),
        "world_size": run.world_size,
        "steps": analysis.steps,
        "spans": run.spans,
        "verdict": lead or verdict.without_findings(analysis, loaded),
        "findings": [_flat(finding) for finding in findings],
        "bottlenecks": list(map(_with_its_place, bottlenecks)),
        "correctness": list(map(_with_its_place, faults)),
        "restarts": [
            {
                **each._asdict(),
                "findings": list(map(_flat, each.findings)),
                "summary": each.sentence(number),
            }
            for number, each in enumerate(earlier, 1)
        ],
        "budget": spent and spent._asdict(),
    }


def summarize(analysis: Analysis, loaded: Loaded, diagnosis: Diagnosis | None = None) -> Json:
    run, layout, calls = loaded.run, analysis.layout, collectives.summarize(analysis)
    diagnosis = diagnosis or diagnose(analysis, loaded)
    return {
        **headline(analysis, loaded, diagnosis),
        "coverage": coverage.of(analysis)[0]._asdict(),
        "segments": [{"first_step": each[0], "last_step": each[-1]} for each in analysis.segments],
        "layout": layout.sizes,
        "groups": layout.summarize_groups(),
        "pipeline": analysis.pipeline._asdict() if analysis.pipeline else None,
        "replay": _replay(analysis.replay) if analysis.replay else None,
        "missing_ranks": run.missing_ranks,
        "other_runs": loaded.others,
        "notes": verdict.notes(analysis, loaded),
        "ranks": [
            r | {"stage": layout.stages.get(r["rank"])} for r in step_time.summarize(analysis)
        ],
        "outliers": outliers.find(analysis, diagnosis.findings),
        "throughput": throughput.summarize(analysis),
        "flops": throughput.flops(run),
        "compute": places.inside_compute(run),
        "profile": profiles.summarize(analysis),
        "overhead": budget.overhead(run),
        "collectives": calls,
        "roles": collectives.by_role(calls),
        "torchrec": plan.summarize(run),
    }


def for_profiling(loaded: Loaded) -> Json:
    """How a run stands, and its ranks' answers to requests for a profile."""
    analysis = Analysis(loaded.run)
    stop = next(iter(detectors.why_it_stopped(analysis)), None)
    has_ended = loaded.run.has_ended or loaded.run.source != "telemetry"
    why_not = "the job has ended" if has_ended else stop and f"the job is stuck. {stop.summary}"
    return {**profiles.status(analysis), "why_not": why_not}


def _with_its_place(found: Bottleneck | correctness.Fault) -> Json:
    return {**vars(found), "where": found.where and found.where._asdict()}


def _flat(finding: Finding) -> Json:
    fields = dataclasses.asdict(finding)
    details = fields.pop("details")
    where = {rank: place._asdict() for rank, place in (finding.where or {}).items()}
    return {**fields, "where": where or None, **details}


def _replay(replay: Replay) -> Json:
    sound = replay.is_sound
    return {
        "steps": len(replay.steps),
        "actual": replay.actual,
        "replayed": replay.replayed,
        "error": replay.error,
        "ideal": replay.ideal if sound else None,
        "lost": 1 - replay.ideal / replay.replayed if sound else None,
        "gains": gains.summarize(replay) if sound else None,
    }


def _lead(
    findings: list[Finding],
    bottlenecks: list[Bottleneck],
    planned: Json | None,
    spent: budget.Budget | None,
) -> str | None:
    """A fault leads, unless it is only a straggler that costs less than a bottleneck does."""
    if bottlenecks and all(
        each.kind == "straggler" and (each.details["share"] or 0) < (bottlenecks[0].share or 0)
        for each in findings
    ):
        opening = spent and f"{spent.parts['compute'] / spent.wall:.0%} of this run was training. "
        # Time that is lost inside the phases counts as training too, and that figure would mislead.
        shown = opening if bottlenecks[0].cause not in _INSIDE_COMPUTE else None
        return (shown or "") + bottlenecks[0].summary
    if findings:
        return findings[0].summary
    if planned and planned["failure"]:
        return str(planned["failure"][0])
    return None
