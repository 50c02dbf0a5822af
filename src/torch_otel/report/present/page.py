"""The report as one page. It has no script and fetches nothing."""

from __future__ import annotations

from statistics import median_low

import jinja2

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.run import Run
from torch_otel.report.detectors import thresholds, verdict
from torch_otel.report.facts import Analysis
from torch_otel.report.present import charts, grid, overview, prose, tables
from torch_otel.report.present.summary import Json


def render(report: Json, analysis: Analysis) -> str:
    findings, plan = report["findings"], report["torchrec"]
    at_fault = {rank for finding in findings for rank in finding["ranks"]}
    slow = {rank for each in findings if each["kind"] == "straggler" for rank in each["ranks"]}
    imbalances = [each for each in report["bottlenecks"] if each["cause"] == "stage_imbalance"]
    heavy = {rank for each in imbalances for rank in each["ranks"]}
    step = _step_to_show(analysis, findings)
    bars = [] if step is None else analysis.timelines[step]
    stages = _one_pipeline(analysis, at_fault)
    lanes = stages or {rank: names.lane(rank) for rank in tables.shown_ranks(report, words.SEVERAL)}
    shares = prose.budget_shares(report["budget"]) if report["budget"] else {}
    by_rank = tables.step_time(report)._replace(title="Time by rank and phase")
    spells = [
        (each["id"], first, last)
        for each in (*findings, *report["bottlenecks"])
        for first, last in each.get("spells", ())
        if each.get("kind") or last - first < analysis.steps * thresholds.THROUGHOUT_SHARE
    ]
    few = len(report["ranks"]) <= words.FEW
    return template("page.html").render(
        report=report,
        entries=prose.entries(report),
        about=overview.throughput(report) + prose.about_the_run(report) + report["notes"],
        facts=_facts(report, analysis.run),
        healthy=report["verdict"] == verdict.HEALTHY,
        shares=shares,
        budget=charts.budget(shares),
        budget_heading=report["budget"] and prose.budget_heading(report["budget"]),
        grid=grid.draw(analysis, at_fault, heavy),
        shares_batches=grid.shares_batches(analysis),
        step=step,
        pipeline_ranks=words.rank_list(stages) if stages else None,
        timeline=charts.timeline(bars, lanes, at_fault, together=bool(stages)),
        phases=names.PHASES,
        step_times=charts.step_times(analysis, slow, spells),
        spells=spells,
        stragglers=words.rank_list(slow) if slow else None,
        by_rank=by_rank,
        distribution=None if few else overview.step_time(report),
        heat=_heat(report),
        roles=overview.roles(report),
        inside=[tables.compute(report), *tables.profile(report.get("profile"))],
        details=[tables.collectives(report), tables.throughput(report)],
        plan_lines=prose.plan_lines(plan) if plan else [],
        plan_tables=[tables.plan_memory(plan), tables.plan_tables(plan)] if plan else [],
    )


def _one_pipeline(analysis: Analysis, at_fault: set[int]) -> dict[int, str]:
    """A rank of each stage, from a copy of the model that has a rank at fault if any does."""
    stages = analysis.layout.stages
    copy = max(analysis.layout.replicas(), key=lambda ranks: bool(ranks & at_fault), default=set())
    ordered = sorted(copy & stages.keys(), key=lambda rank: (rank in at_fault, -rank))
    by_stage = {stages[rank]: rank for rank in ordered}
    return {rank: f"stage {stage}" for stage, rank in sorted(by_stage.items())}


def template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("torch_otel.report.present"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    ).get_template(name)


def _printable(value: object) -> object:
    """Spells out control characters and lone surrogates, which escaping for HTML leaves alone."""
    if hasattr(value, "__html__"):  # a macro's output, whose values have been through here
        return value
    return "\n".join(map(words.printable, str(value).split("\n")))


def _facts(report: Json, run: Run) -> list[str]:
    facts = [f"Run {report['run_id']}", f"world size {report['world_size']}"]
    facts += [f"{report['steps']} steps", *[words.moment(run.start / 1e9)] * bool(run.spans)]
    for setup in run.named.get(names.SETUP, [])[:1]:
        for key, prefix in ((names.TORCH_VERSION, "torch "), (names.BACKEND, "")):
            if key in setup.attributes:
                facts.append(f"{prefix}{setup.attributes[key]}")
    return facts


def _step_to_show(analysis: Analysis, findings: list[Json]) -> int | None:
    """The one that the verdict is about, or else a recent one that most ranks have."""
    for finding in findings:
        if finding["step"] in analysis.timelines:
            return int(finding["step"])
    lanes = {step: len({bar.rank for bar in bars}) for step, bars in analysis.timelines.items()}
    return max(lanes, key=lambda step: (lanes[step], step), default=None)


def _heat(report: Json) -> dict[tuple[str, str], float]:
    """By rank and column, from 0 to 1: how far above the typical rank, as a share of the step."""
    measured = [rank for rank in report["ranks"] if rank["steps"]]
    heat = {}
    for column in names.CAUSES:
        typical = median_low([rank["phases"].get(column, 0) for rank in measured] or [0])
        for rank in measured:
            excess = rank["phases"].get(column, 0) - typical
            heat[str(rank["rank"]), column] = min(
                max(4 * excess / (rank["step_time"]["p50"] or 1), 0), 1
            )
    return heat
