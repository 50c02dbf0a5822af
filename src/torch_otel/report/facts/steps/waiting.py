"""Says what ranks were waiting for. A rank can't know: it takes its peers' figures for the same step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from torch_otel.model import names
from torch_otel.model.outline import Outline, Request
from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.facts.layout.grouping import Layout
from torch_otel.report.facts.steps.table import Table


class Waits(NamedTuple):
    """From the steps that several ranks have."""

    seconds: dict[str, float]
    """All the ranks' waiting, by the part of the budget that it belongs to."""
    transfer: Array
    """By row, the seconds a step that even the last rank to arrive waited for collectives."""

    def shares(self) -> dict[str, float]:
        """With none, all is communication."""
        total = sum(self.seconds.values())
        return {p: s / total for p, s in self.seconds.items()} if total else {"communication": 1.0}


class Wait(NamedTuple):
    """One rank's waiting for one call, which is the last of those that it waited for together."""

    rank: int
    request: Request
    seconds: float
    transfer: float
    """The part that even the member that waited least had. 0 for a send or a receive."""


def split(table: Table, layout: Layout, traced: list[dict[int, Outline]]) -> Waits:
    """In a step, the least that any rank waits bounds the transfer. Traced steps say how tight that is.

    A pipeline's stages wait at different times, so there the traced steps' ratios are all that we have.
    """
    of_least, of_all, in_bubble = _ratios([in_traced_step(step) for step in traced])
    waits, seconds = table["waiting"], {}
    members = arrays.known(waits)
    weights = table.weights * (members > 1)
    for activity, part in _interruptions_waited_for(table):
        seconds[activity] = float(weights @ np.nansum(part, 1))
        waits = waits - part
    total, least = np.nansum(waits, 1), np.nan_to_num(arrays.least(waits)) * members
    # Ranks may take turns at being last, which a roll-up's means don't show and single steps do.
    single = (table.first == table.last) & (members > 1)
    if (by_means := np.nan_to_num(arrays.least(arrays.mean(waits, weights * single)))) > 0:
        least[~single] *= min(np.mean(least[single] / members[single]) / by_means, 1)
    moving = total * of_all if layout.stages else least * of_least
    seconds["communication"] = float(weights @ moving)
    seconds["bubble"] = float(weights @ total) * in_bubble if layout.stages else 0.0
    seconds["waiting"] = float(weights @ total) - seconds["communication"] - seconds["bubble"]
    transfer = np.where(members > 1, arrays.ratio(moving, members), 0.0)
    return Waits({part: round(max(s, 0.0), 9) for part, s in seconds.items()}, transfer)


def in_traced_step(outlines: Mapping[int, Outline]) -> list[Wait]:
    by_call: dict[tuple[str, int, int | None], dict[int, tuple[Request, float]]] = defaultdict(dict)
    for rank, outline in outlines.items():
        for start, end, calls in outline.waits:
            if calls:
                request, sequence, *_ = outline.calls[max(calls)]
                members = by_call[request.group, sequence, request.peer]
                members[rank] = request, members.get(rank, (request, 0.0))[1] + end - start
    found = []
    for members in by_call.values():
        least = min(seconds for _, seconds in members.values())
        found += [
            Wait(rank, request, seconds, 0.0 if request.operation in names.TRANSFERS else least)
            for rank, (request, seconds) in members.items()
        ]
    return found


def _ratios(traced: list[list[Wait]]) -> tuple[float, float, float]:
    """Transfer as a share of the least-waiting rank's waits, and of all waits. Then the bubble's share of all."""
    least = total = moving = bubble = 0.0
    for waits in traced:
        by_rank: dict[int, float] = defaultdict(float)
        for rank, request, seconds, transfer in waits:
            by_rank[rank] += seconds
            moving += transfer
            bubble += seconds if request.operation in names.TRANSFERS else 0.0
        least += min(by_rank.values(), default=0.0) * len(by_rank)
        total += sum(by_rank.values())
    if not (least > 0 and total > 0):
        return 1.0, 0.0, 1.0
    return min((moving + bubble) / least, 1.0), moving / total, bubble / total


def _interruptions_waited_for(table: Table) -> list[tuple[str, Array]]:
    """Each rank's waiting for the rank that was interrupted for longest, by what that was doing."""
    interrupted = table["interrupted"]
    if not (interrupted > 0).any():
        return []
    longest = np.nan_to_num(interrupted).argmax(1)[:, None]
    behind = {
        activity: (np.take_along_axis(table[activity], longest, 1) - table[activity]).clip(0)
        for activity in (*names.INTERRUPTIONS, "paused")
    }
    waited = np.minimum(table["waiting"], arrays.most(interrupted)[:, None] - interrupted)
    each = np.nan_to_num(arrays.ratio(waited, np.add.reduce(list(behind.values()))))
    return [(activity, each * seconds) for activity, seconds in behind.items()]
