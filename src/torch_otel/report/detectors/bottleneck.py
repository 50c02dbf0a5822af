"""A bottleneck, as `report --json` prints it, and what its rules share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch_otel.model.public import public
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.steps.savings import Saving


@public
@dataclass
class Bottleneck:
    """What slows a whole job, with no rank at fault. Its fields are released JSON keys.

    `summary` can stand alone, since the first one's may be the verdict.
    """

    cause: str
    share: float
    """Of the run's wall time, what the fix would win back."""
    ranks: list[int]
    summary: str
    evidence: list[str]
    advice: str
    where: Place | None = None


def is_worth_fixing(saving: Saving, least_times: int = thresholds.RECURRING) -> bool:
    """`least_times` is in how many steps it must happen."""
    if saving.steps < thresholds.LEAST_STEPS or saving.share < thresholds.BOTTLENECK_SHARE:
        return False
    # One long pause on a busy host is no habit, however small the other steps' part is.
    usual = sorted(saving.by_step.values())[: len(saving.by_step) - least_times + 1]
    if len(saving.by_step) < least_times or sum(usual) * least_times < saving.seconds / 2:
        return False
    return saving.seconds >= min(thresholds.LATE_S * saving.steps, thresholds.NOTICEABLE_RUN_S)


def line_of(analysis: Analysis, saving: Saving, activities: Collection[str]) -> Place | None:
    least = thresholds.PLACE_SHARE * saving.share
    return places.costliest(analysis.run, saving.ranks, activities, least)


def at(place: Place | None) -> str:
    return f" at {place}" if place else ""


def mainly_at(place: Place | None) -> str:
    return f", mainly at {place}" if place else ""


def who_does(analysis: Analysis, ranks: Collection[int], verb: str) -> str:
    """As in "rank 0 writes", "ranks 0-3 write" or "every rank writes"."""
    if analysis.run.world_size == 1:
        return f"the job {verb}s"
    if len(ranks) == analysis.run.world_size:
        return f"every rank {verb}s"
    return f"{words.rank_list(ranks)} {verb}{'s' if len(ranks) == 1 else ''}"


def while_others_wait(analysis: Analysis, ranks: Collection[int]) -> str:
    others = analysis.run.world_size - len(ranks)
    return f" while {others} rank{' waits' if others == 1 else 's wait'}" if others > 0 else ""
