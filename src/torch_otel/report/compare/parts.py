"""Which parts of the budget, groups and lines account for a change."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.compare.side import Side
from torch_otel.report.detectors import thresholds
from torch_otel.report.facts import places
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.steps import budget, waiting
from torch_otel.report.facts.steps.table import Table

Json = dict[str, Any]
Change = Callable[[float, float], float]
UNSPLIT = "between_steps"
"""Against a run that isn't itemized: all waiting, checkpoints and evaluation, as one part."""
_STRING = re.compile(r"""\b[rbf]{1,2}(?=["'])|(["']).*?\1""")


def of_budget(baseline: Side, candidate: Side, change: Change) -> dict[str, Json | None]:
    """Each part's seconds a step. The changes add up to the whole. None is a part that can't be told."""
    found: dict[str, Json | None] = dict.fromkeys(budget.PARTS)
    if baseline.steady and candidate.steady:
        is_itemized = baseline.run.is_itemized and candidate.run.is_itemized
        old, new = (
            _parts(side, side.steady, itemized=is_itemized)
            for side in (baseline, candidate)
            if side.steady
        )
        found |= {part: _entry(old[part], new[part], change) for part in old}
    return found


def main(parts: dict[str, Json | None], direction: int, slower: Side) -> str | None:
    """The part that grew most, or for a `direction` of -1 shrank most."""
    known = {part: each["change"] * direction for part, each in parts.items() if each}
    first = max(known, key=known.__getitem__, default=None) if direction else None
    if first != UNSPLIT or not (unsplit := parts[UNSPLIT]):
        return first
    # It is one of these if the others in it are too small to be, even had they been 0 before.
    quicker, slow = sorted(unsplit[side] for side in ("baseline", "candidate"))
    return next(
        (p for p in names.INTERRUPTIONS if _seconds_in(slower, p) > (quicker + slow) / 2), None
    )


def of_groups(baseline: Side, candidate: Side, change: Change) -> list[Json] | None:
    """The mean rank's waiting for each role's calls, from traced steps. None if a side has none."""
    if any(
        side.run.world_size > 1 and not side.analysis.outlines for side in (baseline, candidate)
    ):
        return None
    old, new = _waits(baseline), _waits(candidate)
    found = [
        {
            "role": role,
            "operation": operation,
            **_entry(old[role, operation], new[role, operation], change),
        }
        for role, operation in {*old, *new}
    ]
    return sorted(found, key=lambda each: (-abs(each["change"]), each["operation"]))


def of_lines(baseline: Side, candidate: Side, change: Change, total: float) -> list[Json] | None:
    """None if a side has no samples of its stack.

    A run has few samples, so they only divide up a measured phase that changed a good deal.
    """
    sides = baseline, candidate
    if not all(side.steady and any(r.places for r in side.run.ranks.values()) for side in sides):
        return None
    found = []
    for activity in (*names.OWN_TIME, *names.INTERRUPTIONS):
        grew = change(*(_seconds_in(side, activity) for side in sides))
        if grew / total < thresholds.PART_OF_CHANGE:
            continue
        old, new = (_by_line(side, activity) for side in sides)
        for key in {*old, *new}:
            before, after = (each[key][1] if key in each else 0.0 for each in (old, new))
            entry = _entry(before, after, change)
            if entry["change"] / grew >= thresholds.PLACE_SHARE:
                place = (new.get(key) or old[key])[0]
                found.append({"where": place._asdict(), "activity": activity, **entry})
    return sorted(found, key=lambda each: -abs(each["change"]))[: words.FEW]


def _entry(old: float, new: float, change: Change) -> Json:
    return {"baseline": old, "candidate": new, "change": change(old, new)}


def _parts(side: Side, table: Table, *, itemized: bool) -> dict[str, float]:
    parts = {p: s / table.steps for p, s in budget.of_steps(side.analysis, table).items()}
    if itemized:
        return parts | {"paused": 0.0}  # it is no part of a step's time
    own = {part: parts[part] for part in ("compute", "data", "gc", "other")}
    own["compute"] += parts["compilation"]
    return own | {UNSPLIT: side.pace.seconds - sum(own.values())}


def _seconds_in(side: Side, activity: str) -> float:
    return float(np.nanmean(side.steady.mean(activity))) if side.steady else 0.0


def _waits(side: Side) -> dict[tuple[str | None, str], float]:
    found: dict[tuple[str | None, str], float] = defaultdict(float)
    steps, roles = side.analysis.outlines, side.analysis.layout.roles
    for outlines in steps.values():
        for _, request, seconds, _ in waiting.in_traced_step(outlines):
            role = roles[request.group].name if request.group in roles else None
            found[role, request.operation] += seconds / len(outlines) / len(steps)
    return found


def _by_line(side: Side, activity: str) -> dict[tuple[str, str, object], tuple[Place, float]]:
    """The mean rank's seconds a step. A line is known by its code, since edits move its number."""
    found: dict[tuple[str, str, object], tuple[Place, float]] = {}
    assert side.steady is not None
    for rank, mean in zip(side.steady.ranks, side.steady.mean(activity).tolist(), strict=True):
        shares = places.shares(side.run, rank, places.sampled_as(activity))
        if np.isnan(mean) or not sum(shares.values()):
            continue
        seconds = mean / len(side.run.ranks)
        # Only the costliest lines are listed, and they must not be given the others' time.
        whole = max(sum(shares.values()), seconds * len(side.run.ranks) / side.pace.seconds / 2)
        for place, share in shares.items():
            code = _STRING.sub("", place.code or "")  # one run may have them masked
            key = PurePath(place.file).name, place.function, code or place.line
            found[key] = place, found.get(key, (place, 0.0))[1] + seconds * share / whole
    return found
