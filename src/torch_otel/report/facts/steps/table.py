"""The step table as detectors see it: for each column, an array of seconds a step by `[row, rank]`.

A row is one step, or a roll-up of many, and then its values are their means. NaN is a step that a rank
lacks, or in which its waiting could not be told from its work.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torch_otel.model import names, step_table
from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.collected.rank_steps import Rows

_SUMS = {
    "own": names.OWN_TIME,
    "interrupted": (*names.INTERRUPTIONS, "paused"),
    "duration": step_table.PARTS,
    "period": tuple(part for part in step_table.PARTS if part != "paused"),
}
"""More columns. `period` is a step and the gap before it, for as long as the process ran.
`duration` is the step alone."""
_OF_UNMEASURED_STEPS_TOO = ("period", "duration", "unknown", *step_table.COUNTS)


@dataclass(frozen=True, eq=False)
class Table:
    """Some of the rows and ranks. Nothing changes once it is made."""

    ranks: list[int]
    first: Array
    last: Array
    weights: Array
    """How many steps each row stands for."""
    _means: dict[str, Array]
    _peaks: dict[str, Array]
    _rows: Array
    _places: Array
    """Where its rows and its ranks are in those arrays, which all its parts share."""

    @classmethod
    def of(cls, ranks: list[int], rows_of: Callable[[int], Rows]) -> Table:
        """A row is as long as it must be for every rank's rows to lie inside one."""
        # Each rank's rows are made twice, since all of them at once would take much memory.
        firsts, lasts = zip(Rows.none()[:2], *(rows_of(rank)[:2] for rank in ranks), strict=True)
        first, last = arrays.runs(np.concatenate(firsts), np.concatenate(lasts), apart=0).T
        shape = len(step_table.COLUMNS), len(first), len(ranks)
        sums, peaks = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        for place, rows in enumerate(map(rows_of, ranks)):
            rows = rows.rolled_up(last.searchsorted(rows.first))
            at, used = last.searchsorted(rows.first), np.flatnonzero(rows.sums.any(0))[:, None]
            sums[used, at, place] = rows.sums.T[used[:, 0]]
            peaks[used, at, place] = rows.peaks.T[used[:, 0]]
        named = dict(zip(step_table.COLUMNS, sums, strict=True))
        longest = dict(zip(step_table.COLUMNS, peaks, strict=True))
        weights = named["steps"].max(1, initial=0).astype(float)
        everything = np.arange(len(first)), np.arange(len(ranks))
        return cls(ranks, first, last, weights, _Means(named), longest, *everything)

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, column: str) -> Array:
        return _pick(self._means[column], self._rows, self._places)

    def by_ranks(self, column: str, ranks: list[int]) -> Array:
        """The same for some of its ranks, in this order."""
        return _pick(
            self._means[column], self._rows, self._places[np.searchsorted(self.ranks, ranks)]
        )

    def peak(self, column: str) -> Array:
        """The most that any one step of a row spent on it."""
        ticks: Array = _pick(self._peaks[column], self._rows, self._places)
        return np.asarray(ticks.astype(float) / step_table.TICKS_A_SECOND)

    def mean(self, column: str) -> Array:
        """By rank."""
        return arrays.mean(self[column], self.weights)

    def where(self, rows: Array | slice) -> Table:
        first, last, weights = self.first[rows], self.last[rows], self.weights[rows]
        return replace(self, first=first, last=last, weights=weights, _rows=self._rows[rows])

    def since(self, step: int) -> Table:
        return self.where(self.first >= step)

    def one_by_one(self) -> Table:
        """Without the roll-ups, in whose means what varies from step to step is lost."""
        return self.where(self.first == self.last)

    def only(self, ranks: Collection[int]) -> Table:
        """These ranks, and the rows that were measured on any of them."""
        chosen = np.isin(self.ranks, list(ranks))
        kept = np.array(self.ranks, int)[chosen].tolist()
        table = replace(self, ranks=kept, _places=self._places[chosen])
        return table.where(arrays.known(table["own"]) > 0)

    def without(self, ranks: Collection[int]) -> Table:
        return self.only(set(self.ranks).difference(ranks)) if ranks else self

    def at(self, step: int, column: str) -> dict[int, float]:
        """By rank, for those that have this very step."""
        values = self.where((self.first == step) & (self.last == step))[column]
        pairs = (pair for row in values for pair in zip(self.ranks, row.tolist(), strict=True))
        return {rank: value for rank, value in pairs if not np.isnan(value)}

    @cached_property
    def steps(self) -> int:
        return int(self.weights.sum())

    @cached_property
    def pace(self) -> Array:
        """By row, the typical rank's `period`."""
        return arrays.median(self["period"])

    @cached_property
    def seconds(self) -> float:
        """Of the run, that its rows cover."""
        return float(self.weights @ self.pace)

    def evened(self, by_row: Array) -> dict[int, float]:
        """By their first step, its means over stretches of equal length. Single steps stay as they are."""
        reached, total = np.r_[0, self.weights.cumsum()], np.r_[0, (self.weights * by_row).cumsum()]
        edges = np.linspace(0, reached[-1], 1 + round(reached[-1] / self.weights.max(initial=1)))
        means = np.diff(np.interp(edges, reached, total)) / np.diff(edges)
        rows = reached.searchsorted(edges[:-1], "right") - 1
        steps = (self.first[rows] + edges[:-1] - reached[rows]).astype(int)
        return dict(zip(steps.tolist(), means.tolist(), strict=True))


def _pick(values: Array, rows: Array, places: Array) -> Array:
    return np.asarray(values[np.ix_(rows, places)])


class _Means(dict[str, Array]):
    """Works each column out when it is first asked for."""

    def __init__(self, sums: dict[str, Array]) -> None:
        self._sums = sums

    def __missing__(self, column: str) -> Array:
        sums = self._sums
        total = np.add.reduce([sums[part] for part in _SUMS.get(column, [column])], dtype=float)
        if column == "duration":
            total -= sums["gap"]
        steps = sums["steps"] - (0 if column in _OF_UNMEASURED_STEPS_TOO else sums["unmeasured"])
        unit = 1 if column in step_table.COUNTS else step_table.TICKS_A_SECOND
        self[column] = arrays.ratio(np.divide(total, unit), steps)
        return self[column]
