"""Which of a run's steps we have, and in what form. An all-clear is a claim about those alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torch_otel.report import arrays
from torch_otel.report.facts import Analysis

_ON_THE_WAY_S = 30.0
"""A running rank's latest steps may be this far behind its peers' in reaching us."""


class Coverage(NamedTuple):
    """`report --json` prints it as it is. Each step is in one of the three."""

    steps: int
    """Those that every rank gave one by one."""
    summarized: int
    """Those that some rank gave only in a roll-up."""
    missing: list[list[int]]
    """The first and last of each range that some rank lacks."""


def of(analysis: Analysis) -> tuple[Coverage, list[int]]:
    """With the ranks that lack steps."""
    run, table = analysis.run, analysis.every_step
    first, last = run.window.start, min(run.window.stop, analysis.steps) - 1
    on_the_way = _ON_THE_WAY_S * table.steps / (table.seconds or 1.0)
    everything = arrays.between(np.zeros((0, 2), int), first, last)
    unseen = [everything[: len(run.missing_ranks)]]
    missing, lacking = unseen.copy(), []
    for number, rank in run.ranks.items():
        own_last, behind = rank.step_count - 1, analysis.steps - analysis.step_counts[number]
        own_last += behind if behind > on_the_way and not rank.has_ended else 0
        gaps = [
            arrays.between(ranges, first, min(own_last, run.window.stop - 1))
            for ranges in (rank.steps.seen, rank.steps.covered)
        ]
        if arrays.length(gaps[1]) <= rank.steps_without_rows > 0:
            continue
        for found, own in zip((unseen, missing), gaps, strict=True):
            found.append(analysis.numberings[number].nearest(own).clip(first, last))
        lacking += [number] * bool(len(gaps[1]))
    not_singly, nowhere = (arrays.runs(*np.concatenate(each).T) for each in (unseen, missing))
    counts = [arrays.length(each) for each in (everything, not_singly, nowhere)]
    return Coverage(counts[0] - counts[1], counts[1] - counts[2], nowhere.tolist()), sorted(lacking)
