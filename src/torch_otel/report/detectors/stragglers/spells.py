"""In which ranges of steps is a rank's own time above its peers', beyond the noise that they show?

We bet against the idea that it is like them. If it is, its lateness `x` in a step averages no more than
theirs, `m`. A stake `b` of our capital then returns `1 - b + b * x / m`, which is a fair bet at best.
By Ville's inequality, fair bets multiply capital by `1 / p` with a chance of `p` at most, whatever the
noise looks like. So the logarithm of the returns is evidence that adds up from step to step, and a
spell is a stretch in which it passes a bar. The bar rises with the logarithm of the ranks and steps
that we looked at, which keeps false alarms from rising with either.

A high stake finds a rank that is late steadily, and a low one a rank that pauses now and then.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.detectors import thresholds
from torch_otel.report.facts.steps import lateness
from torch_otel.report.facts.steps.table import Table

_STAKES = (0.9, 0.1, 0.01)


class Spell(NamedTuple):
    """A stretch of a table's rows, which begins and ends with one in which the rank is late."""

    rows: range
    evidence: float
    """As a multiple of the bar."""


class Lateness:
    """Of the ranks of `table`, by `[row, rank]`."""

    def __init__(self, table: Table, world_size: int) -> None:
        excess = lateness.excess(table, table["own"] - lateness.queued(table))
        self.table, self.excess = table, np.nan_to_num(excess)
        """Without any waiting for a core."""
        self.whole_excess = np.nan_to_num(lateness.excess(table, table["own"]))
        self.floor = np.fmax(thresholds.LATE_S, thresholds.LATE_SHARE * table.pace)
        self.late = self.excess >= self.floor[:, None]
        self._lateness = self.excess * self.late
        self.is_known = ~np.isnan(excess)
        self._bar = math.log(len(_STAKES) * world_size * len(table) / thresholds.FALSE_ALARMS)
        self._noise, self.times = np.zeros_like(excess), self.late.astype(float)
        """In at least how many of the row's steps it was late."""
        for rows in (single := table.first == table.last), ~single:
            self._noise[rows] = _peers_lateness(self._lateness[rows])
        if not single.all():
            self.times[~single] *= self._times_in(table.where(~single), self._lateness[~single])
        self._steps_a_time = table.weights[:, None] / self.times.clip(1)

    def spells(self) -> Iterator[tuple[int, list[Spell]]]:
        """For each rank that has any: its place in the table, and its spells in order."""
        by_place: dict[int, list[Spell]] = {}
        for stake in _STAKES:
            evidence = self._evidence(stake)
            for place, spells in by_place.items():  # those of a higher stake have been spent
                for spell in spells:
                    evidence[spell.rows, place] = 0
            capital = np.r_[np.zeros_like(evidence[:1]), evidence.cumsum(0)]
            rises = (capital - np.minimum.accumulate(capital)).max(0)
            for place in np.flatnonzero(rises >= 1).tolist():
                for spell in _rises(capital[:, place].tolist()):
                    rows, weights = spell.rows, self.table.weights[spell.rows]
                    is_costly = weights @ (self.excess[rows, place] - self.floor[rows]) >= 0
                    if stake == _STAKES[0] or is_costly:
                        by_place[place] = _joined(by_place.get(place, []), spell)
        yield from self._beyond_habit(by_place)

    def _beyond_habit(self, by_place: dict[int, list[Spell]]) -> Iterator[tuple[int, list[Spell]]]:
        """Noise can come in spells too. Where other ranks have many, a spell must be far costlier."""
        listed = [(place, spell) for place, spells in by_place.items() for spell in spells]
        places, starts, stops = (
            np.array([(p, s.rows.start, s.rows.stop) for p, s in listed], int).reshape(-1, 3).T
        )
        lost = np.r_[self.excess[:1] * 0, (self.table.weights[:, None] * self.excess).cumsum(0)]
        costs, kept = lost[stops, places] - lost[starts, places], defaultdict(list)
        for (place, spell), cost in zip(listed, costs, strict=True):
            along = places[(starts < spell.rows.stop) & (stops > spell.rows.start)]
            others = np.sort(np.r_[[0.0] * thresholds.RECURRING, costs[~np.isin(places, along)]])
            stark = thresholds.STARK * (self.table.weights[spell.rows] @ self.floor[spell.rows])
            usual = others[-thresholds.RECURRING]
            if cost >= min(thresholds.LASTING * usual, thresholds.COSTLY_S, stark):
                kept[place].append(spell)
        yield from sorted(kept.items())

    def _evidence(self, stake: float) -> Array:
        # Even where peers are never late, we take a delay at the floor to be common.
        usual = np.fmax(self._noise, stake * self.floor[:, None] / thresholds.RECURRING)
        # A pause is judged on a single step, so it must be well above the floor.
        least = self.floor[:, None] * (1 if stake == _STAKES[0] else thresholds.LASTING)
        late_by = self._lateness * (self._lateness * self._steps_a_time >= least)
        won = np.log1p(stake * (late_by / usual - 1)) / self._bar
        # No one step may decide, or one or two freak pauses would make a straggler.
        won = won.clip(max=1 / thresholds.RECURRING + 1e-9)
        # A roll-up's late steps count one by one only as far as it stands out from its peers'.
        clear = self._lateness / np.fmax(self._noise * thresholds.LASTING, 1e-9)
        counted = np.where(
            late_by > 0, np.fmin(self.times, clear).clip(1), self.table.weights[:, None]
        )
        return np.asarray(won * counted * self.is_known)

    @staticmethod
    def _times_in(rolled: Table, late_by: Array) -> Array:
        """The time lost, over the most that one step can have lost."""
        above = (rolled.peak(part) - rolled[part] for part in names.OWN_TIME)
        longest = late_by + np.fmax.reduce(list(above)).clip(0)
        return np.nan_to_num(arrays.ratio(late_by * rolled.weights[:, None], longest)).clip(1)


def _peers_lateness(late_by: Array) -> Array:
    """For each rank, its typical peer's mean. A peer's own freak pauses say nothing of the noise."""
    if len(late_by) < thresholds.RECURRING:
        return np.zeros(late_by.shape[1])
    means = late_by.clip(max=np.sort(late_by, 0)[-thresholds.RECURRING]).mean(0)
    ordered, middle = np.sort(means), (len(means) - 2) // 2
    return np.asarray(np.where(means <= ordered[middle], ordered[middle + 1], ordered[middle]))


def _rises(capital: list[float]) -> Iterator[Spell]:
    """From each low to the next high, where it rises by the bar before it falls by as much."""
    low = high = 0
    for at, value in enumerate([*capital, -math.inf]):
        if capital[high] - capital[low] >= 1:
            if value <= capital[high] - 1:
                yield Spell(range(low, high), capital[high] - capital[low])
                low = high = at
        elif value <= capital[low]:
            low = high = at
        if at < len(capital) and value > capital[high]:
            high = at


def _joined(spells: list[Spell], new: Spell) -> list[Spell]:
    """With `new` taking in those that it touches."""
    apart = [s for s in spells if s.rows.stop < new.rows.start or s.rows.start > new.rows.stop]
    taken = [new, *(spell for spell in spells if spell not in apart)]
    rows = range(min(s.rows.start for s in taken), max(s.rows.stop for s in taken))
    return sorted([*apart, Spell(rows, sum(s.evidence for s in taken))], key=lambda s: s.rows.start)
