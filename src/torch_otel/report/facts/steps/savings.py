"""What a run would save if ranks stopped spending time on something."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps.table import Table


class Saving(NamedTuple):
    """Over the steps that were measured."""

    table: Table
    """The rows that were looked at."""
    by_row: Array
    """In seconds a step."""
    peaks: Array
    """By row, the most that one step would save."""
    share: float
    """Of the run's wall time."""
    ranks: list[int]
    """Those that spend at least half as long on it as the rank that spends most."""
    is_sample: bool = False
    """The steps are a profiler's, which has warmed up before them."""

    @property
    def seconds(self) -> float:
        return float(self.table.weights @ self.by_row)

    @property
    def steps(self) -> int:
        return self.table.steps

    @property
    def times(self) -> int:
        """In how many steps it happened. For a roll-up, in at least how many."""
        return round(float(np.nansum(arrays.ratio(self.table.weights * self.by_row, self.peaks))))


def of(
    analysis: Analysis,
    column: str,
    apart: Collection[int] = (),
    *,
    part: Callable[[Table], Array] | None = None,
    since: int = 1,
) -> Saving:
    """Of a column or a `part` of it, from step `since` on, as if the ranks set `apart` weren't there.

    A step is as long as its busiest rank makes it, so only that rank's time is saved. A pipeline's
    stages run one after another, so there any rank's is.
    """
    is_sample = analysis.run.source == "traces"
    table = analysis.table.since(since * (not is_sample)).without(apart)
    spent, busy = part(table) if part else table[column], table["own"] + table["interrupted"]
    saved = arrays.most(spent)
    if not analysis.layout.stages:
        saved = arrays.most(busy) - arrays.most(busy - spent)
    saved = np.nan_to_num(saved).clip(0)
    peaks = np.fmin(arrays.most(table.peak(column)), table.weights * saved)
    by_rank = table.weights @ np.nan_to_num(spent)
    ranks = np.array(table.ranks, int)[by_rank >= by_rank.max(initial=0) / 2].tolist()
    share = float(table.weights @ saved) / (analysis.table.seconds or 1.0)
    return Saving(table, saved, np.fmax(peaks, saved), share, ranks, is_sample)
