"""A rank dropped a batch's backward pass or its optimizer step."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.failures.patterns.explanation import (
    Explanation,
    alone,
    is_out_of_step,
    its_peers,
)
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene, Standing


def _may_matter(rank: Standing, step: int) -> bool:
    return bool(rank.finished or rank.trail["out_of_data"] or step >= rank.trail["step"] - 2)


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    # A skip in a stream is harmless. It tells only at once, or when it makes the rank end early.
    skips = alone(scene, "skipped", _may_matter)
    if not (skips and is_out_of_step(finding, scene)):
        return None
    first = min(skips.values(), key=lambda odd: odd["step"])
    what = "skipped the optimizer step"
    if first["skipped"] == "backward":
        what = (
            "ran a forward pass with no backward"
            if first["forward"]
            else "dropped a batch with no backward pass"
        )
    return Explanation(
        "skipped_step",
        skips,
        f"{words.sentence(words.rank_list(skips))} {what} in step {first['step']}, "
        f"and has been out of step since{its_peers(scene, skips)}.",
        "Agree on a skip across ranks: all-reduce a flag, such as whether the loss is finite, and skip on all or none.",
    )
