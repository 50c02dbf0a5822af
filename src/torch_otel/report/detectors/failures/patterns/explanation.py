"""What a pattern's rule returns, and what those rules share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.stops.positions import Scene, Standing


class Explanation(NamedTuple):
    """It takes the place of a finding's ranks, summary and advice."""

    pattern: str
    ranks: Collection[int]
    summary: str
    advice: str
    evidence: tuple[str, ...] = ()
    places: dict[int, Place] | None = None
    """By rank, where the fault is, if that isn't where the rank now stands."""
    contradicts: bool = False
    """The finding's own words would mislead beside it."""
    stacks: dict[int, str] | None = None
    """By rank, if they aren't those at which the ranks now stand."""


def is_out_of_step(finding: Finding, scene: Scene) -> bool:
    """Whether the job stopped because its ranks parted ways, and not because one is stuck or dead."""
    if not any(each.call for each in scene.values()):
        return False
    parted = finding.kind == "mismatch" or finding.cause in ("not_arrived", "exited")
    return parted and all(rank in scene and scene[rank].is_out_of_step for rank in finding.ranks)


def alone(
    scene: Scene, kind: str, matters: Callable[[Standing, int], bool] = lambda rank, step: True
) -> dict[int, dict[str, Any]]:
    """By rank, its first odd step that has this key, where some peer's same step was as usual."""
    odd = {
        rank: each.trail["odd_steps"] for rank, each in scene.items() if "odd_steps" in each.trail
    }

    def was_usual(peer: int, step: int) -> bool:
        trail = scene[peer].trail
        remembered = trail.get("odd_steps_since", step + 1) <= step <= trail["step"]
        return remembered and all(each["step"] != step for each in odd[peer])

    found = {}
    for rank, steps in odd.items():
        for each in (each for each in steps if matters(scene[rank], each["step"])):
            if (
                kind in each
                and rank not in found
                and any(was_usual(peer, each["step"]) for peer in odd)
            ):
                found[rank] = each
    return found


def its_peers(scene: Scene, ranks: Collection[int]) -> str:
    """As in ", while rank 0 waits in all_reduce at train.py:30". Empty if no other rank waits."""
    waiting = {rank: each for rank, each in scene.items() if each.call and rank not in ranks}
    for first in waiting.values():
        alike = [rank for rank, each in waiting.items() if each.place == first.place]
        verb = "waits" if len(alike) == 1 else "wait"
        return f", while {words.rank_list(alike)} {verb} in {first.call and first.call.operation}{at(first.place)}"
    return ""
