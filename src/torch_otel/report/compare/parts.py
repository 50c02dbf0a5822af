"""Which parts of the budget, groups and lines account for a change."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePath
from statistics import fmean
from typing import Any

from torch_otel.model import names
from torch_otel.report.collected.run import Row
from torch_otel.report.compare.side import Side
from torch_otel.report.detectors import thresholds
from torch_otel.report.facts import places
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.steps import budget, waiting

Json = dict[str, Any]
Change = Callable[[float, float], float]
UNSPLIT = "between_steps"
"""Against an older run: checkpoints, evaluation and waiting between steps, as one part."""
_MOST_LINES = 5
_STRING = re.compile(r"""\b[rbf]{1,2}(?=["'])|(["']).*?\1""")


def of_budget(baseline: Side, candidate: Side, change: Change) -> dict[str, Json | None]:
    """Each part's seconds a step. The changes add up to the whole. None is a part that can't be told."""
    found: dict[str, Json | None] = dict.fromkeys(budget.PARTS)
    if baseline.steady and candidate.steady:
        split = _coarse if baseline.is_older or candidate.is_older else _fine
        old, new = split(baseline), split(candidate)
        found |= {part: _entry(old[part], new[part], change) for part in old}
    return found


def main(parts: dict[str, Json | None], direction: int, slower: Side) -> str | None:
    """The part that grew most, or for a `direction` of -1 shrank most."""
    known = {part: each for part, each in parts.items() if each}
    if not (known and direction):
        return None
    first, second, *_ = sorted(known, key=lambda part: -direction * known[part]["change"])
    if first != UNSPLIT:
        return first
    if slower.is_older:
        return None
    # It is one of these if the others in it are too small to be, even had they been 0 before.
    own = _fine(slower)
    largest = max(("checkpoint", "evaluation"), key=own.__getitem__)
    quicker, slow = sorted(known[UNSPLIT][side] for side in ("baseline", "candidate"))
    at_least = (own[largest] - quicker) / (slow - quicker or 1) * abs(known[UNSPLIT]["change"])
    return (
        largest
        if at_least > max(abs(known[UNSPLIT]["change"]) / 2, direction * known[second]["change"])
        else None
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
    return sorted(found, key=lambda each: -abs(each["change"]))[:_MOST_LINES]


def _entry(old: float, new: float, change: Change) -> Json:
    return {"baseline": old, "candidate": new, "change": change(old, new)}


def _mean(side: Side, seconds: Callable[[Row], float]) -> float:
    return fmean(fmean(map(seconds, rows.values())) for rows in side.steady.values())


def _own(side: Side) -> dict[str, float]:
    found = dict.fromkeys(("compute", "data", "gc", "other"), 0.0)
    for name in names.OWN_TIME:
        found["compute" if name in names.COMPUTE else name] += _seconds_in(side, name)
    return found


def _seconds_in(side: Side, activity: str) -> float:
    return _mean(side, lambda row: row.seconds_in(activity))


def _fine(side: Side) -> dict[str, float]:
    """As the report's budget has them."""
    found = dict.fromkeys(budget.PARTS, 0.0) | _own(side)
    found |= {name: _seconds_in(side, name) for name in names.INTERRUPTIONS}
    preparing = _mean(side, lambda row: row.preparing)
    found["compute"] += preparing
    found["other"] -= preparing
    waited = _seconds_in(side, "waiting")
    for part, share in side.analysis.waits_in(side.steady).shares({}).items():
        found[part] += waited * share
    return found


def _coarse(side: Side) -> dict[str, float]:
    """From only what the first release recorded."""
    found = _own(side)
    found["compute"] += _seconds_in(side, "compilation")
    least = fmean(min(row.exposed for row in rows.values()) for rows in side.steady.values())
    found |= {"communication": least, "waiting": _mean(side, lambda row: row.exposed) - least}
    return found | {UNSPLIT: side.pace.seconds - sum(found.values())}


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
    for rank in side.run.ranks:
        shares = places.shares(side.run, rank, places.sampled_as(activity))
        rows = [rows[rank] for rows in side.steady.values() if rank in rows]
        if not (rows and sum(shares.values())):
            continue
        seconds = fmean(row.seconds_in(activity) for row in rows) / len(side.run.ranks)
        # Only the costliest lines are listed, and they must not be given the others' time.
        whole = max(sum(shares.values()), seconds * len(side.run.ranks) / side.pace.seconds / 2)
        for place, share in shares.items():
            code = _STRING.sub("", place.code or "")  # one run may have them masked
            key = PurePath(place.file).name, place.function, code or place.line
            found[key] = place, found.get(key, (place, 0.0))[1] + seconds * share / whole
    return found
