"""One rank's rows of the step table, in memory that doesn't grow with the run's length.

The latest steps are held one by one. Older ones are rolled up, into ever longer ranges.
"""

from __future__ import annotations

import zlib
from array import array
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from torch_otel.model.step_table import COLUMNS, Block
from torch_otel.report import arrays
from torch_otel.report.arrays import Array

STEPS = COLUMNS.index("steps")


class Rows(NamedTuple):
    """Ranges of steps. `sums` and `peaks` have a column for each of `COLUMNS`."""

    first: Array
    last: Array
    sums: Array
    peaks: Array

    @classmethod
    def none(cls) -> Rows:
        return cls.singles(np.zeros(0, np.int64), np.zeros((0, len(COLUMNS)), np.float32))

    @classmethod
    def singles(cls, steps: Array, values: Array) -> Rows:
        return cls(steps, steps, values, values)

    @classmethod
    def joined(cls, *parts: Rows) -> Rows:
        """In the order of their steps."""
        rows = cls(*map(np.concatenate, zip(*parts, strict=True)))
        is_in_order = (np.diff(rows.first) >= 0).all()
        return rows if is_in_order else rows.pick(np.argsort(rows.first, kind="stable"))

    def pick(self, which: Array | slice) -> Rows:
        return Rows(*(each[which] for each in self))

    def rolled_up(self, keys: Array) -> Rows:
        """Neighbours with equal keys become one row."""
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        if len(starts) == len(keys):
            return self
        ways: tuple[Any, ...] = np.minimum, np.maximum, np.add, np.maximum
        return Rows(*(way.reduceat(each, starts) for way, each in zip(ways, self, strict=True)))


class RankSteps:
    """It takes blocks in any order, and a step that comes twice counts once."""

    def __init__(self) -> None:
        self.singles = Rows.none()
        self.anchors = np.zeros((0, 2), np.int64)
        """For each of `singles`: a number for its group, and its sequence number or 0."""
        self.seen = np.zeros((0, 2), np.int64)
        """The ranges of steps that came one by one."""
        self._older, self._length = Rows.none(), 1
        self._stored = Rows.none()
        """The rank's own roll-ups, which also hold the steps that did not come one by one."""
        self.cut_roll_ups: tuple[int, int] | None = None
        """The first and last step of those that an end of the window falls in. They are left out."""

    def add(self, blocks: list[Block], room: int, window: range) -> None:
        """It keeps the steps in `window`: `room` of them one by one, and twice as many roll-ups."""
        for block in (block for block in blocks if block.last is not None):
            first, last = _column([block], "step"), _column([block], "last")
            stored = Rows(first, last, _values([block]), _values([block], "max_"))
            is_inside = (first >= window.start) & (last < window.stop)
            if (is_cut := (last >= window.start) & (first < window.stop) & ~is_inside).any():
                self.cut_roll_ups = int(first[is_cut].min()), int(last[is_cut].max())
            stored = stored.pick(is_inside)
            self._stored = max(self._stored, stored, key=lambda rows: rows.sums[:, STEPS].sum())
        if blocks := [block for block in blocks if block.last is None]:
            self._add_singles(blocks, window)
        if (excess := len(self.anchors) - room) > 0:
            self._roll_up(
                Rows.singles(self.singles.first[:excess], self.singles.sums[:excess]), 2 * room
            )
            self._keep(self.singles.first, self.singles.sums, self.anchors, np.arange(-room, 0))

    @property
    def count(self) -> int:
        """One more than the last step that it knows of."""
        return 1 + int(max(self.seen.max(initial=-1), self._stored.last.max(initial=-1)))

    @property
    def covered(self) -> Array:
        """The ranges of steps that it has in either form."""
        first, last, sums, _ = self._stored
        whole = sums[:, STEPS] > last - first
        return np.asarray(np.r_[self.seen, np.stack([first[whole], last[whole]], 1)])

    def roll_ups(self) -> Rows:
        """All that isn't in `singles`."""
        first, last, sums, peaks = self._coarsened(self._stored)
        if not (len(first) and len(self.seen)):
            return self._stored if len(first) else self._older
        held = Rows.joined(self._older, self.singles)
        before = np.r_[np.zeros((1, len(COLUMNS))), held.sums.cumsum(0, np.float64)]
        known = (
            before[held.first.searchsorted(last, "right")] - before[held.first.searchsorted(first)]
        )
        # What is left of a roll-up must not overlap the steps at its ends that we do have.
        opening, closing = (self.seen[self._range_at(each)] for each in (first, last))
        first = np.where(self._has_seen(first), opening[:, 1] + 1, first)
        last = np.where(self._has_seen(last), closing[:, 0] - 1, last)
        rest = Rows(first, last, (sums - known).clip(0).astype(np.float32), peaks)
        return Rows.joined(self._older, rest.pick((rest.sums[:, STEPS] > 0) & (first <= last)))

    def _roll_up(self, leaving: Rows, most: int) -> None:
        reached = self._older.first.searchsorted(leaving.first[0] // self._length * self._length)
        changed = Rows.joined(self._older.pick(slice(reached, None)), leaving)
        self._older = Rows.joined(self._older.pick(slice(reached)), self._coarsened(changed))
        while len(self._older.first) > most:
            self._length *= 2
            self._older = self._coarsened(self._older)

    def _coarsened(self, rows: Rows) -> Rows:
        """Into the ranges that ranks use themselves: 0, 1, 2-3, 4-7 and so on, up to one length."""
        early, later = np.frexp(rows.first)[1], rows.first // self._length * self._length
        return rows.rolled_up(np.where(later > 0, later, 1 << early.astype(np.int64) >> 1))

    def _add_singles(self, blocks: list[Block], window: range) -> None:
        steps, new = np.unique(_column(blocks, "step"), return_index=True)
        wanted = ~self._has_seen(steps) & (steps >= window.start) & (steps < window.stop)
        steps, new = steps[wanted], new[wanted]
        self.seen = arrays.runs(np.r_[self.seen[:, 0], steps], np.r_[self.seen[:, 1], steps])
        groups = list(chain.from_iterable(block.column("group") for block in blocks))
        numbers = {name: zlib.crc32(name.encode(errors="replace")) for name in set(groups)}
        anchors = np.c_[list(map(numbers.__getitem__, groups)), _column(blocks, "sequence")]
        steps = np.r_[self.singles.first, steps]
        values = np.r_[self.singles.sums, _values(blocks)[new]]
        self._keep(steps, values, np.r_[self.anchors, anchors[new]], steps.argsort(kind="stable"))

    def _keep(self, steps: Array, values: Array, anchors: Array, which: Array) -> None:
        self.singles, self.anchors = Rows.singles(steps[which], values[which]), anchors[which]

    def _range_at(self, steps: Array) -> Array:
        return np.asarray((self.seen[:, 0].searchsorted(steps, "right") - 1).clip(0))

    def _has_seen(self, steps: Array) -> Array:
        if not len(self.seen):
            return np.zeros(len(steps), bool)
        first, last = self.seen[self._range_at(steps)].T
        return np.asarray((first <= steps) & (steps <= last))


def _column(blocks: list[Block], name: str) -> Array:
    found = array("q")
    for block in blocks:
        found.fromlist(block.column(name))
    return np.frombuffer(found, np.int64)


def _values(blocks: list[Block], prefix: str = "") -> Array:
    """Single precision is exact to the microsecond for steps of up to 16 s."""
    values = np.zeros((sum(len(block.step) for block in blocks), len(COLUMNS)), np.float32)
    for index, name in enumerate(COLUMNS):
        if any(map(attrgetter(prefix + name), blocks)):
            values[:, index] = _column(blocks, prefix + name)
    return values
