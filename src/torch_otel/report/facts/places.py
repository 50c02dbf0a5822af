"""The lines of the user's code that time goes to, from samples of each rank's stack."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import PurePath
from statistics import median
from typing import Any, NamedTuple

from torch_otel.model import names
from torch_otel.model.public import public
from torch_otel.report import words
from torch_otel.report.collected.run import Run


@public
class Place(NamedTuple):
    """`report --json` prints it as an object."""

    file: str
    line: int
    function: str
    code: str | None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Place:
        code = fields.get("code")
        text = None if code is None else str(code)
        return cls(str(fields["file"]), int(fields["line"]), str(fields["function"]), text)

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


class Interruption(NamedTuple):
    """All the checkpoints, evaluations or compilations that came from one place on one rank."""

    api: str
    background: bool
    calls: int
    seconds: float
    place: Place | None
    guard: str | None


def named_in(entry: dict[str, Any], key: str = "place") -> Place | None:
    return Place.of(entry[key]) if entry.get(key) else None


def sampled_as(cause: str) -> list[str]:
    """The activities that make up one of `names.OWN_TIME`, or `communication`."""
    return {"other": ["other", "preparing"], "communication": ["waiting"]}.get(cause, [cause])


def shares(run: Run, rank: int, activities: Collection[str]) -> dict[Place, float]:
    """Of the rank's time, for each line that it spent on one of these activities."""
    found: dict[Place, float] = defaultdict(float)
    for entry in map(json.loads, run.ranks[rank].places):
        if entry["activity"] in activities:
            found[Place.of(entry)] += float(entry["share"])
    return found


def costliest(
    run: Run, ranks: Collection[int], activities: Collection[str], least: float
) -> Place | None:
    """None unless the mean rank spends at least this share of its time there."""
    return _largest(mean_shares(run, ranks, activities), least)


def mean_shares(
    run: Run, ranks: Collection[int], activities: Collection[str]
) -> dict[Place, float]:
    found: dict[Place, float] = defaultdict(float)
    sampled = [rank for rank in ranks if run.ranks[rank].places]
    for rank in sampled:
        for place, share in shares(run, rank, activities).items():
            found[place] += share / len(sampled)
    return found


def inside_compute(run: Run) -> list[dict[str, Any]]:
    """The costliest first. A share is of the mean rank's time."""
    found = Counter(mean_shares(run, run.ranks, names.COMPUTE)).most_common(words.SEVERAL)
    return [{"share": min(share, 1.0), "where": place._asdict()} for place, share in found]


def most_different(
    run: Run, rank: int, peers: Collection[int], activities: Collection[str], least: float
) -> Place | None:
    """Where a rank spends the most time beyond its typical peer's. Hosts' paths may differ."""
    others = [
        {
            (str(place), place.function): share
            for place, share in shares(run, peer, activities).items()
        }
        for peer in peers
        if run.ranks[peer].places
    ]
    beyond = {
        place: share - median(other.get((str(place), place.function), 0.0) for other in others)
        for place, share in shares(run, rank, activities).items()
        if others
    }
    return _largest(beyond, least)


def interruptions(run: Run, rank: int, name: str) -> list[Interruption]:
    """Those whose spans have this name, the longest first."""
    return [
        Interruption(
            str(entry["api"]),
            bool(entry["background"]),
            int(entry["calls"]),
            float(entry["seconds"]),
            Place.of(entry["place"]) if entry["place"] else None,
            entry.get("guard"),
        )
        for entry in map(json.loads, run.ranks[rank].summary.get(names.RUN_INTERRUPTIONS, ()))
        if entry["name"] == name
    ]


def _largest(found: dict[Place, float], least: float) -> Place | None:
    place = max(found, key=found.__getitem__, default=None)
    return place if place and found[place] >= least else None
