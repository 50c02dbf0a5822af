"""Each rank's collectives by kind, with their time split into waiting and transfer."""

from __future__ import annotations

import json
from collections import defaultdict
from statistics import fmean, median
from typing import Any

from torch_otel.model import limits
from torch_otel.report.arrays import percentiles
from torch_otel.report.collected.run import Calls, Run
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.replay import what_if

Key = tuple[str, str, str, int]
"""An operation, a group, an origin and a rank."""
_OF_THE_TYPICAL_RANK = ("waiting", "transfer", "bus_bandwidth")


def summarize(analysis: Analysis) -> list[dict[str, Any]]:
    """Counts, sizes and durations are from each rank's totals, if it has any. The rest are from traces."""
    run, splits = analysis.run, _splits(analysis.run)
    rows = {key: _from_spans(key, calls, splits.get(key)) for key, calls in run.calls.items()}
    seconds = {key: sum(calls.durations) for key, calls in run.calls.items()}
    transfers = (
        _transfers(analysis) if any(rank.spans_omitted for rank in run.ranks.values()) else {}
    )
    for number, rank in run.ranks.items():
        for total in map(json.loads, rank.call_totals):
            key = str(total["operation"]), str(total["group"]), str(total["origin"]), number
            row = rows.get(key) or _from_spans(key, Calls(count=1), None)
            rows[key], seconds[key] = row | _from_totals(total), float(total.get("seconds") or 0)
            rows[key]["every_call"] = rank.has_counted_every_call
            if rank.spans_omitted:  # the spans that were kept are the longest, and no fair sample
                transfer = transfers.get(key[:3]) if total.get("timed") else None
                waiting = (
                    None if transfer is None else max(seconds[key] / total["timed"] - transfer, 0)
                )
                rows[key] |= {"waiting": waiting, "transfer": transfer, "bus_bandwidth": None}
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for key in rows:
        totals[key[:3]] += seconds[key]
    roles = analysis.layout.roles
    return [
        rows[key]
        | {
            "role": roles[key[1]].name if key[1] in roles else None,
            "in_steps": _recurs(run.calls.get(key), rows[key]["calls"], analysis.steps),
        }
        for key in sorted(rows, key=lambda key: (-totals[key[:3]], key))
    ]


def _recurs(traced: Calls | None, calls: int, steps: int) -> bool:
    """False for what only set-up, warm-up or teardown does. All of that is traced."""
    if traced is None or calls > traced.count or not steps:
        return True
    return traced.last_step >= min(limits.WARM_UP_STEPS, steps - 1)


def by_role(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls that recur, over all the groups that have one role. The costliest come first."""
    kinds: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        if row["in_steps"]:
            kinds[row["role"], row["operation"], row["origin"]].append(row)
    return [
        {
            "role": role,
            "operation": operation,
            "origin": origin,
            "groups": len({row["group"] for row in same}),
            "ranks": (ranks := len({row["rank"] for row in same})),
            "calls": (calls := sum(row["calls"] for row in same)) / ranks,
            "errors": sum(row["errors"] for row in same),
            "mean_size": sum(row["mean_size"] * row["calls"] for row in same) / max(calls, 1),
            "duration": {p: _typical([row["duration"][p] for row in same]) for p in ("p50", "p95")},
            **{key: _typical([row[key] for row in same]) for key in _OF_THE_TYPICAL_RANK},
            "every_call": all(row["every_call"] for row in same),
        }
        for (role, operation, origin), same in kinds.items()
    ]


def _typical(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _splits(run: Run) -> dict[Key, list[float]]:
    """The last rank to arrive waits for nobody, so its duration is the transfer."""
    splits: dict[Key, list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
    for (group, _), entries in run.matched.items():
        timed = [entry for entry in entries if entry[2] >= 0]
        if len(timed) >= max(2, len(run.members[group])):
            transfer = min(entry[2] for entry in timed)
            for rank, signature, seconds, origin in timed:
                split = splits[signature.operation, group, origin, rank]
                split[0] += 1
                split[1] += seconds - transfer
                split[2] += transfer
    return splits


def _transfers(analysis: Analysis) -> dict[tuple[str, ...], float]:
    """The same from the replay, which has every call of its steps."""
    found: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for step in analysis.replay.steps if analysis.replay else ():
        for index, request in what_if.requests(step.graph):
            found[request.operation, request.group, request.origin].append(
                step.graph.seconds[index]
            )
    return {key: fmean(seconds) for key, seconds in found.items()}


def _from_spans(key: Key, calls: Calls, split: list[float] | None) -> dict[str, Any]:
    return {
        **dict(zip(("operation", "group", "origin", "rank"), key, strict=True)),
        "calls": calls.count,
        "errors": calls.errors,
        "mean_size": calls.size / calls.count,
        "duration": percentiles(calls.durations),
        "waiting": split[1] / split[0] if split else None,
        "transfer": split[2] / split[0] if split else None,
        "bus_bandwidth": percentiles(calls.bandwidths)["p50"],
        "every_call": False,
    }


def _from_totals(total: dict[str, Any]) -> dict[str, Any]:
    calls = int(total["calls"])
    return {
        "calls": calls,
        "errors": int(total.get("errors") or 0),
        "mean_size": float(total["size"]) / max(calls, 1),
        "duration": {
            p: None if total.get(p) is None else float(total[p]) for p in ("p50", "p95", "p99")
        },
    }
