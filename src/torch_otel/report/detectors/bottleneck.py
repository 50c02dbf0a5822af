"""A bottleneck, as `report --json` prints it, and what its rules share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from torch_otel.model.public import public
from torch_otel.report import arrays, words
from torch_otel.report.detectors import thresholds
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.steps.savings import Saving


@public
@dataclass
class Bottleneck:
    """What slows a whole job, with no rank at fault. Its fields are released JSON keys."""

    cause: str
    """What takes the time."""
    share: float | None
    """Of the run's wall time, what the fix would win back. For `startup`, of the whole job. Null where that
    can't be measured."""
    ranks: list[int]
    """Those that spend the time."""
    summary: str
    """What is wrong, and its price."""
    evidence: list[str]
    """Sentences that say what it rests on."""
    advice: str
    """What to change."""
    where: Place | None = None
    """The line to change, if one stands out."""
    id: str = ""
    """A name that stays the same as the run grows."""
    spells: Sequence[Sequence[int]] = ()
    """The first and last step of each range in which it held."""
    active: bool = True
    """Whether it still held at the last step."""


def from_saving(
    cause: str, saving: Saving, summary: str, evidence: list[str], advice: str, where: Place | None
) -> Bottleneck:
    """It holds in the rows that lose half of its mean share or more, and between them while they recur."""
    table = saving.table
    held = table.where(saving.by_row >= saving.share / 2 * table.pace)
    usual_gap = np.median(held.first[1:] - held.last[:-1]) if len(held) > 1 else 1
    patience = int(max(thresholds.RECURRING * usual_gap, thresholds.FEW_STEPS, table.steps / 100))
    spells = arrays.runs(held.first, held.last, patience).tolist()
    is_active = bool(spells and table.last[-1] - spells[-1][1] <= patience)
    share, ranks = saving.share, saving.ranks
    return Bottleneck(cause, share, ranks, summary, evidence, advice, where, "", spells, is_active)


def is_worth_fixing(saving: Saving, least_times: int = thresholds.RECURRING) -> bool:
    """`least_times` is in how many steps it must happen."""
    if saving.is_sample:  # somebody chose those few steps as typical
        return saving.share >= thresholds.BOTTLENECK_SHARE
    if saving.steps < thresholds.LEAST_STEPS or saving.share < thresholds.BOTTLENECK_SHARE:
        return False
    # One long pause on a busy host is no habit, however small the other steps' part is.
    freaks = np.sort(saving.peaks)[::-1][: least_times - 1].sum()
    if saving.times < least_times or (saving.seconds - freaks) * least_times < saving.seconds / 2:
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
