"""A rank left the training loop while its peers trained on."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.failures.patterns.explanation import Explanation, its_peers
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene, Standing


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if finding.kind == "failure" and finding.cause != "exited":
        return None
    training = {
        rank: each
        for rank, each in scene.items()
        if each.call and each.trail.get("in_step") and not each.trail.get("stopping")
    }
    if not training:
        return None
    loops = {loop for each in training.values() for loop in each.trail.get("loops", ())}
    latest = max(each.trail["step"] for each in training.values())

    def has_left(own: Standing) -> bool:
        own_loops = own.trail.get("loops")
        # Ranks may each have a loop of their own, and be stuck in it.
        outside = (
            own_loops is not None
            and loops
            and loops.isdisjoint(own_loops)
            and (own.call or not own_loops)
        )
        trained = 0 < own.trail.get("step", 0) <= latest
        return (
            trained
            and not own.trail.get("phase")
            and bool(own.finished or outside or own.trail.get("stopping"))
        )

    left = [rank for rank, each in scene.items() if has_left(each)]
    if not left or (finding.kind != "mismatch" and not set(finding.ranks) & set(left)):
        return None
    first = scene[left[0]]
    return Explanation(
        "left_early",
        left,
        f"{words.sentence(words.rank_list(left))} left the loop after {words.count(first.trail['step'], 'step')}"
        f"{f' and went on to {first.place}' if first.place else ''}{its_peers(scene, left)}.",
        "Share the decision to stop: broadcast it from the rank that makes it, or all-reduce a flag, "
        "so that every rank leaves in the same step.",
    )
