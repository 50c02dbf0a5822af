"""Ranks disagree on their calls of `new_group`."""

from __future__ import annotations

import re
from collections import defaultdict

from torch_otel.report import words
from torch_otel.report.detectors.failures.patterns.explanation import Explanation, is_out_of_step
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.stops.positions import Scene

_CREATING = re.compile(r"distributed_c10d\.py.*, in _?new_group")


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    made = {
        rank: dict(enumerate(trail["groups"], trail["group_count"] - len(trail["groups"])))
        for rank, each in scene.items()
        if "groups" in (trail := each.trail)
    }
    creating = {rank for rank, each in scene.items() if _CREATING.search(each.stack)}
    if not (creating or is_out_of_step(finding, scene)):
        return None
    remembered = max((min(own, default=0) for own in made.values()), default=0)
    for index in range(
        remembered, max((max(own, default=-1) + 1 for own in made.values()), default=0)
    ):
        sides: dict[str | None, list[int]] = defaultdict(list)
        for rank, own in made.items():
            # A rank that is stuck in its own code, or in an earlier group, may yet make this one.
            if index in own or (scene[rank].is_out_of_step and rank not in creating):
                sides[own[index][0] if index in own else None].append(rank)
        if len(sides) > 1:
            usual = max(sides, key=lambda members: (len(sides[members]), members is not None))
            odd = sorted(
                rank for members, ranks in sides.items() if members != usual for rank in ranks
            )
            said = " and ".join(
                f"{words.rank_list(ranks)} {f'gave it the members {members}' if members else 'never made it'}"
                for members, ranks in list(sides.items())[:3]
            )
            return Explanation(
                "group_creation",
                odd,
                f"The ranks disagree on call {index + 1} of new_group: {said}.",
                "Every rank must create every group, in the same order, even those that it is not a member of.",
                places={
                    rank: Place.of(place)
                    for rank in (*odd, sides[usual][0])
                    if index in made[rank] and (place := made[rank][index][1])
                },
            )
    return None
