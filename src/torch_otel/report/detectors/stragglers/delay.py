"""Measures what a rank loses in its spells."""

from __future__ import annotations

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.stragglers.spells import Lateness, Spell


class Delay:
    """One rank beside some of its `peers`. Its figures are in seconds a step."""

    def __init__(
        self, lateness: Lateness, place: int, peers: list[int], found: list[Spell]
    ) -> None:
        """`place` is the rank's in the table."""
        self.compared, self.found, self.peers = lateness.table, found, peers
        table, self.rank = lateness.table, lateness.table.ranks[place]
        rows = np.concatenate([spell.rows for spell in found])
        late = rows[lateness.late[rows, place]]
        self._spells, self.late = table.where(rows), table.where(late)
        self.excesses = lateness.whole_excess[late, place]
        self.excess, self.floor = (
            float(np.median(self.excesses)),
            float(lateness.floor[rows].mean()),
        )
        self.cost = float(self.late.weights @ self.excesses)
        self.steps = self._spells.steps
        net, whole = (
            self._spells.weights @ each[rows, place]
            for each in (lateness.excess, lateness.whole_excess)
        )
        self.is_queued = bool(whole <= 0 or net <= (1 - thresholds.EXPLAINED_SHARE) * whole)
        """Whether waiting for a core explains it after all, or its peers' waiting for one does."""
        self.is_recurring = self.late.steps < self.steps / 2
        self.spells = [[int(table.first[s.rows[0]]), int(table.last[s.rows[-1]])] for s in found]
        self.late_lately = float(lateness.times[found[-1].rows, place].sum())
        """How many late steps its last spell has."""
        # Its peers' latest steps may have reached us before its own.
        since = (table.weights * lateness.is_known[:, place])[found[-1].rows.stop :].sum()
        self.is_active = bool(since < thresholds.RECURRING * self.steps / self.late.steps)
        self.cause = max(names.OWN_TIME, key=self._behind_in)
        """Where it is furthest behind its peers."""

    @property
    def late_share(self) -> float:
        """Of its spells' time, that in which it is late. A steady delay counts for all of it."""
        return self.late.seconds / self._spells.seconds if self.is_recurring else 1.0

    def typical(self, column: str) -> tuple[float, float]:
        """Its own median over the late steps, and its peers'."""
        own, peers = (
            arrays.median(self.late.by_ranks(column, each)) for each in ([self.rank], self.peers)
        )
        return float(arrays.median(own)), float(arrays.median(peers))

    def means(self, column: str) -> tuple[float, float]:
        """Its own mean over the spells, and its typical peer's."""
        table = self._spells
        own, *peers = arrays.mean(table.by_ranks(column, [self.rank, *self.peers]), table.weights)
        return float(own), float(arrays.median(np.array(peers)))

    def resembles(self, worse: Delay) -> bool:
        shared = np.isin(worse.late.first, self.late.first).mean()
        return bool(min(shared, self.excess / worse.excess) >= thresholds.ALIKE_SHARE)

    def _behind_in(self, column: str) -> float:
        values = self.late.by_ranks(column, [self.rank, *self.peers])
        return float(arrays.median(values[:, 0] - arrays.median(values[:, 1:])))
