"""Ranks split a step's batch into different numbers of passes."""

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
from torch_otel.report.facts.stops.positions import Scene


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    departed = alone(scene, "passes") or _stopped_short(scene)
    if not (departed and is_out_of_step(finding, scene)):
        return None
    odd = min(departed.values(), key=lambda each: each["step"])
    return Explanation(
        "uneven_microbatches",
        departed,
        f"{words.sentence(words.rank_list(departed))} ran {words.count(odd['passes'], 'microbatch', 'es')} "
        f"in step {odd['step']}, where earlier steps had {odd['usual']}{its_peers(scene, departed)}.",
        "Each pass communicates, so agree on their number: all-reduce its maximum, and pad with empty passes.",
    )


def _stopped_short(scene: Scene) -> dict[int, dict[str, int]]:
    """Those that wait after fewer passes than usual, while a peer is in a pass of the same step."""
    held = {
        rank: each.trail
        for rank, each in scene.items()
        if each.call and "backward_passes" in each.trail
    }
    in_a_pass = {trail["step"] for trail in held.values() if trail.get("phase") == "forward"}
    return {
        rank: {"step": trail["step"], "passes": done, "usual": usual}
        for rank, trail in held.items()
        for done, usual in [trail["backward_passes"]]
        if 0 < done < usual
        and trail["step"] in in_a_pass
        and trail.get("phase") in (None, "optimizer")
    }
