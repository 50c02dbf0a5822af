"""Compares two runs. docs/reference/report.md gives the method."""

from __future__ import annotations

from typing import Any

from torch_otel.report.compare import differences, pace, parts
from torch_otel.report.compare.side import Side
from torch_otel.report.detectors import thresholds

Json = dict[str, Any]
_NOT_ITEMS = ("flops",)


def compare(baseline: Side, candidate: Side) -> Json:
    """What `compare --json` prints, apart from its verdict."""
    sides = baseline, candidate
    unit = _unit(baseline, candidate)
    before, after = (side.items[unit] if unit else 1.0 for side in sides)

    def change(old: float, new: float) -> float:
        """Seconds a step on each side, as a share of the baseline's whole time."""
        return (new * before / after - old) / baseline.pace.seconds

    total = change(baseline.pace.seconds, candidate.pace.seconds)
    interval = pace.interval(
        total, baseline.pace_beside(candidate.pace.long), candidate.pace_beside(baseline.pace.long)
    )
    regressed, improved = bool(interval and interval[0] > 0), bool(interval and interval[1] < 0)
    direction = regressed - improved
    by_part = parts.of_budget(baseline, candidate, change)
    main_part = parts.main(by_part, direction, candidate if regressed else baseline)
    ratio = candidate.run.world_size / baseline.run.world_size
    return {
        "change": total,
        "interval": interval,
        "per": unit or "step",
        "regressed": regressed,
        "improved": improved,
        "cause": main_part if regressed else None,
        "gained_in": main_part if improved else None,
        "scaling_efficiency": 1 / (1 + total) / ratio if unit and ratio != 1 else None,
        "parts": by_part,
        "groups": parts.of_groups(baseline, candidate, change),
        "lines": parts.of_lines(baseline, candidate, change, total) if direction else [],
        "differences": differences.between(baseline, candidate),
        "baseline": baseline.describe(),
        "candidate": candidate.describe(),
        "notes": _notes(baseline, candidate, unit),
    }


def _unit(baseline: Side, candidate: Side) -> str | None:
    """Tokens measure work better than samples do. A missing rank's items are unknown."""
    if baseline.run.missing_ranks or candidate.run.missing_ranks:
        return None
    shared = sorted(baseline.items.keys() & candidate.items.keys() - set(_NOT_ITEMS))
    return next((unit for unit in ("tokens", "samples", *shared) if unit in shared), None)


def _notes(baseline: Side, candidate: Side, unit: str | None) -> list[str]:
    notes = []
    if (baseline.run.attempt_id, baseline.run.start) == (
        candidate.run.attempt_id,
        candidate.run.start,
    ):
        notes.append(
            "Both sides are the same run. Pick two with --baseline-run and --candidate-run."
        )
    if unit is None:
        notes.append(
            "Items can't be counted in both runs, so this compares steps, however much work each does."
        )
    for name, side in (("baseline", baseline), ("candidate", candidate)):
        if side.loaded.others and side.is_newest:
            notes.append(f"The {name} is the newest run in its source. --{name}-run picks another.")
        notes += [f"In the {name}: {note}" for note in side.loaded.first_notes(3)]
        if side.run.missing_ranks:
            notes.append(f"The {name} has no data from some of its ranks.")
        if side.failures:
            notes.append(f"The {name} did not end well. {side.failures[0].summary}")
        if side.pace.error is None:
            notes.append(
                f"The {name} has too few measured steps for an interval, which needs "
                f"{thresholds.COMPARED_STEPS} after warm-up."
            )
        if not side.steady:
            notes.append(
                f"Most of the {name}'s steps were not measured in parts, so no part is compared."
            )
        elif not side.run.is_itemized:
            notes.append(
                f"The {name} is from an older release. It can't tell checkpoints, evaluation and waiting "
                "apart, counts compilation as compute, and has no source lines or loader "
                "options. Its items are estimated from traced steps."
            )
    return notes
