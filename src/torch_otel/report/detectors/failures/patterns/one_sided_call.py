"""Only some ranks ran code that communicates."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.failures.patterns.explanation import (
    Explanation,
    is_out_of_step,
    its_peers,
)
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene

_ADVICE = {
    "evaluation": "Evaluate on every rank, or on one with code that doesn't communicate. For DDP that is "
    "model.module, since the wrapper's forward pass broadcasts buffers.",
    "checkpoint": "Call a sharded save on every rank. Only the writing of a gathered state belongs to one.",
}
_ANY = "Run that call on every rank, outside any condition that differs between them."


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if not is_out_of_step(finding, scene):
        return None
    callers, activity = _during_an_interruption(scene)
    callers = callers or _by_where_they_are(finding, scene)
    if not callers or len(callers) == len(scene):
        return None
    first, others = scene[callers[0]], [rank for rank in scene if rank not in callers]
    what = f"called {first.call.operation}" if first.call else "communicated"
    during = {"evaluation": " in evaluation", "checkpoint": " in a checkpoint"}.get(activity, "")
    rest = its_peers(scene, callers) or f", after {words.rank_list(others)} had finished"
    return Explanation(
        "one_sided_call",
        callers if len(callers) <= len(others) else others,
        f"Only {words.rank_list(callers)} {what}{during}{at(first.place)}{rest}.",
        _ADVICE.get(activity, _ANY),
    )


def _during_an_interruption(scene: Scene) -> tuple[list[int], str]:
    """The ranks that have just communicated in an evaluation or a checkpoint, and which it was."""
    if not all(each.trail for each in scene.values()):
        return [], ""
    asides = {rank: each.trail["aside"] for rank, each in scene.items() if "aside" in each.trail}
    latest = max(asides.values(), key=lambda aside: aside["step"], default=None)
    if latest is None or latest["step"] < min(each.trail["step"] for each in scene.values()) - 1:
        return [], ""
    callers = [rank for rank, aside in asides.items() if aside == latest]
    return (callers, latest["activity"]) if len(callers) < len(scene) else ([], "")


def _by_where_they_are(finding: Finding, scene: Scene) -> list[int]:
    """Those in a call that is outside the training phases, and that the others went past."""
    held = {rank: each for rank, each in scene.items() if each.call and each.trail}
    if not all(rank in held or each.finished for rank, each in scene.items()):
        return []
    if finding.kind == "mismatch":
        at_fault = finding.details["group"], finding.details["sequence"]
        if not all(each.call and each.call[1:3] == at_fault for each in held.values()):
            return []  # they have moved on from the calls that differ
        if len({each.place for each in held.values()}) < 2:
            return []
        if not all(each.place or each.trail.get("phase") for each in held.values()):
            return []  # with no stack, it may as well have left the loop
    elif len(held) == len(scene) or len({each.trail.get("step") for each in scene.values()}) > 1:
        return []
    outside = [rank for rank, each in held.items() if not each.trail.get("phase")]
    if len(outside) < len(scene):
        return outside
    operations = {rank: each.call.operation for rank, each in held.items() if each.call}
    return [rank for rank in outside if operations[rank] != "barrier"]
