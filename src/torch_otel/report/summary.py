"""The whole report as plain data: what `--json` prints, and what the text and the page show."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from torch_otel.model import names
from torch_otel.report import plan, verdict
from torch_otel.report.finding import Finding
from torch_otel.report.run import Calls, Rank, Run
from torch_otel.report.sources import Loaded

Json = dict[str, Any]


def summarize(loaded: Loaded) -> Json:
    run = loaded.run
    findings, planned = verdict.diagnose(run), plan.summarize(run)
    return {
        "run_id": run.run_id,
        "attempt_id": run.attempt_id,
        "world_size": run.world_size,
        "steps": run.steps,
        "spans": run.spans,
        "verdict": _lead(loaded, findings, planned),
        "findings": [_flat(finding) for finding in findings],
        "missing_ranks": run.missing_ranks,
        "other_runs": loaded.others,
        "notes": verdict.notes(loaded),
        "ranks": _ranks(run),
        "throughput": _throughput(run),
        "collectives": _collectives(run),
        "torchrec": planned,
    }


def _flat(finding: Finding) -> Json:
    fields = dataclasses.asdict(finding)
    details = fields.pop("details")
    return {**fields, **details}


def _lead(loaded: Loaded, findings: list[Finding], planned: Json | None) -> str:
    if findings:
        return findings[0].summary
    if planned and planned["failure"]:
        return str(planned["failure"][0])
    return verdict.without_findings(loaded)


def _ranks(run: Run) -> list[Json]:
    traced_phases: dict[int, dict[str, float]] = defaultdict(
        lambda: dict.fromkeys(names.PHASES, 0.0)
    )
    for (number, step, phase), seconds in run.phases.items():
        if step in (traced := run.ranks[number].traced):
            traced_phases[number][phase] += seconds / len(traced)
    return [_rank(number, run.ranks[number], traced_phases[number]) for number in sorted(run.ranks)]


def _rank(number: int, rank: Rank, traced_phases: dict[str, float]) -> Json:
    """Phases are means of own time, where waiting is known, and leave out the first step."""
    rows = [row for step, row in rank.rows.items() if step or len(rank.rows) == 1]
    durations = {**rank.traced, **{step: row.duration for step, row in rank.rows.items()}}
    phases: Json = dict(traced_phases)
    if rows:
        phases = {cause: fmean(row.own[i] for row in rows) for i, cause in enumerate(names.CAUSES)}
        phases["waiting"] = fmean(max(row.duration + row.gap - sum(row.own), 0) for row in rows)
    return {
        "rank": number,
        "host": rank.host,
        "steps": len(durations),
        "step_time": _percentiles(durations.values()),
        "phases": phases,
        "memory": rank.memory,
    }


def _throughput(run: Run) -> Json:
    """Items a second for the whole job: in traced steps, and over whole epochs with their gaps."""
    rates: dict[str, float] = defaultdict(float)
    for rank in run.ranks.values():
        if seconds := sum(rank.traced.values()):
            for unit, count in rank.items.items():
                rates[unit] += count / seconds
    return {
        unit: {
            "per_second": rate,
            "epoch_per_second": fmean(run.epochs[unit]) * len(run.ranks)
            if run.epochs.get(unit)
            else None,
        }
        for unit, rate in sorted(rates.items())
    }


def _collectives(run: Run) -> list[Json]:
    """The last rank to arrive waits for nobody, so its duration is the transfer."""
    splits: dict[tuple[str, str, str, int], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
    for (group, _), entries in run.matched.items():
        timed = [entry for entry in entries if entry[2] >= 0]
        if len(timed) >= max(2, len(run.members[group])):
            transfer = min(entry[2] for entry in timed)
            for rank, signature, seconds, origin in timed:
                split = splits[signature.operation, group, origin, rank]
                split[0] += 1
                split[1] += seconds - transfer
                split[2] += transfer
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for key, calls in run.calls.items():
        totals[key[:3]] += sum(calls.durations)
    ordered = sorted(run.calls, key=lambda key: (-totals[key[:3]], key))
    return [_collective(key, run.calls[key], splits.get(key)) for key in ordered]


def _collective(key: tuple[str, str, str, int], calls: Calls, split: list[float] | None) -> Json:
    return {
        **dict(zip(("operation", "group", "origin", "rank"), key, strict=True)),
        "calls": calls.count,
        "errors": calls.errors,
        "mean_size": calls.size / calls.count,
        "duration": _percentiles(calls.durations),
        "waiting": split[1] / split[0] if split else None,
        "transfer": split[2] / split[0] if split else None,
        "bus_bandwidth": _percentiles(calls.bandwidths)["p50"],
    }


def _percentiles(values: Iterable[float]) -> dict[str, float | None]:
    ordered = sorted(values)
    return {
        f"p{percent}": ordered[max(0, -(-len(ordered) * percent // 100) - 1)] if ordered else None
        for percent in (50, 95, 99)
    }
