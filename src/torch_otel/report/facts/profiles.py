"""The latest profile: what the mean rank spends on what, and what one spends beyond its peers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from torch_otel.model.profile_trace import COMMUNICATION
from torch_otel.report import words
from torch_otel.report.facts import Analysis

Json = dict[str, Any]
_KINDS = ("operator", "module", "kernel")
_DIFFERS_BY, _OF_A_STEP = 1.25, 0.02
"""A few steps of two healthy ranks differ by less than these."""


class _Own(NamedTuple):
    """One rank's, in seconds a step."""

    head: Json
    step: float
    spent: dict[str, Counter[str]]


def summarize(analysis: Analysis) -> Json | None:
    if not (ranks := _latest(analysis)):
        return None
    step = fmean(each.step for each in ranks.values()) or 1.0
    kernels = fmean(each.spent["all_kernels"].total() for each in ranks.values())

    def listed(kind: str, whole: float) -> list[Json]:
        totals = sum((each.spent[kind] for each in ranks.values()), Counter[str]())
        return [_entry(name, s / len(ranks), whole) for name, s in totals.most_common(words.MANY)]

    heads = [each.head for each in ranks.values()]
    return {
        "ranks": sorted(ranks),
        "steps": sorted({int(h["first"]) + n for h in heads for n in range(min(h["steps"], 1024))}),
        "seconds_per_step": step,
        "operators": listed("operator", step),
        "modules": listed("module", step),
        "kernels": listed("kernel", kernels) if kernels else None,
        "differences": _differences(analysis, ranks),
        "traces": {str(n): each.head.get("trace") for n, each in sorted(ranks.items())},
    }


def status(analysis: Analysis) -> Json:
    """What `torch-otel profile` needs to know before it asks, and while it waits."""
    run, table = analysis.run, analysis.table or analysis.every_step
    return {
        "run_id": run.run_id,
        "attempt_id": run.attempt_id,
        "world_size": run.world_size,
        "steps": analysis.steps,
        "step_time": float(np.median(table.pace[-words.MANY :])) if len(table) else None,
        "last_seen": run.end / 1e9,
        "ranks": sorted(run.ranks),
        "answers": [
            {"rank": number, "id": entry["id"], "refusal": entry.get("refusal")}
            for number, rank in run.ranks.items()
            for entry in rank.entries("profile")
            if entry["kind"] == "request"
        ],
        "profile": summarize(analysis),
    }


def refusals(analysis: Analysis) -> list[str]:
    ranks = defaultdict(list)
    for number, rank in analysis.run.ranks.items():
        for why in filter(None, (entry.get("refusal") for entry in rank.entries("profile"))):
            ranks[str(why)].append(number)
    return [f"No profile was taken on {words.rank_list(n)}: {why}." for why, n in ranks.items()]


def _latest(analysis: Analysis) -> dict[int, _Own]:
    found = {}
    for number, rank in analysis.run.ranks.items():
        entries, spent = rank.entries("profile"), defaultdict[str, Any](Counter)
        if head := next((e for e in entries if e["kind"] == "request" and "seconds" in e), None):
            steps = max(int(head["steps"]), 1)
            for entry in (e for e in entries if e["kind"] in (*_KINDS, "all_kernels")):
                spent[entry["kind"]][str(entry.get("name"))] += float(entry["seconds"]) / steps
            found[number] = _Own(head, float(head["seconds"]) / steps, spent)
    last = max((each.head for each in found.values()), key=lambda h: h["first"], default={})
    return {number: each for number, each in found.items() if each.head["id"] == last["id"]}


def _entry(name: str, seconds: float, whole: float) -> Json:
    return {"name": name, "seconds_per_step": seconds, "share": min(seconds / (whole or 1), 1.0)}


def _differences(analysis: Analysis, ranks: dict[int, _Own]) -> list[Json]:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for number in ranks:
        alike[analysis.layout.work_of(number)].append(number)
    busy = dict(zip(analysis.table.ranks, analysis.table.mean("own"), strict=True))
    found: list[Json] = []
    for group in alike.values():
        for number in group:
            if peers := [n for n in group[: words.MANY] if n != number]:
                operators, modules = (
                    _beyond(ranks[number], [ranks[n] for n in peers], kind) for kind in _KINDS[:2]
                )
                # A module's time may be a wait for a slower rank, or be its operators' once more.
                is_slower = busy.get(number, 0) > median(busy.get(n, 0) for n in peers)
                is_needed = is_slower and modules.total() > 2 * operators.total()
                inside = next(iter(modules), None)
                found += [
                    _entry(name, seconds, ranks[number].step)
                    | {"rank": number, "kind": kind, "module": None if kind == "module" else inside}
                    for kind, each in (("operator", operators), ("module", modules))
                    for name, seconds in each.most_common(words.FEW)
                    if kind == "operator" or is_needed
                ]
    return sorted(found, key=lambda each: -each["seconds_per_step"])[: words.MANY]


def _beyond(own: _Own, peers: list[_Own], kind: str) -> Counter[str]:
    """The largest first. A peer that doesn't list a name may have spent as much as on its last."""
    found: dict[str, Any] = {}
    for name, seconds in own.spent[kind].items():
        usual = median(
            p.spent[kind].get(name, min(p.spent[kind].values(), default=0)) for p in peers
        )
        differs = seconds > max(usual * _DIFFERS_BY, usual + _OF_A_STEP * own.step)
        if differs and not COMMUNICATION.search(name):
            found[name] = seconds - usual
    return Counter(dict(Counter(found).most_common()))
