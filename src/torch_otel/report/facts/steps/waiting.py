"""Says what ranks were waiting for. A rank can't know: it takes its peers' figures for the same step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.outline import Outline, Request
from torch_otel.report.collected.run import Row
from torch_otel.report.facts.layout.grouping import Layout


class Waits(NamedTuple):
    """From the steps that several ranks have."""

    seconds: dict[str, float]
    """All the ranks' waiting, by the part of the budget that it belongs to."""
    transfer: dict[int, float]
    """By step, the seconds that even the last rank to arrive waited for collectives."""

    def shares(self, earlier: Mapping[str, float]) -> dict[str, float]:
        """Of these seconds and those of `earlier` steps together. With none, all is communication."""
        known = Counter(self.seconds) + Counter(earlier)
        return {part: s / known.total() for part, s in known.items()} or {"communication": 1.0}


class Wait(NamedTuple):
    """One rank's waiting for one call, which is the last of those that it waited for together."""

    rank: int
    request: Request
    seconds: float
    transfer: float
    """The part that even the member that waited least had. 0 for a send or a receive."""


def split(
    by_step: Mapping[int, Mapping[int, Row]], layout: Layout, traced: list[dict[int, Outline]]
) -> Waits:
    """In a step, the least that any rank waits bounds the transfer. Traced steps say how tight that is.

    A pipeline's stages wait at different times, so there the traced steps' ratios are all that we have.
    """
    seconds: dict[str, float] = defaultdict(float)
    transfer = {}
    of_least, of_all, in_bubble = _ratios([in_traced_step(step) for step in traced])
    for step, rows in by_step.items():
        if len(rows) < 2 or not all(row.pauses for row in rows.values()):
            continue
        longest, waits = max(rows.values(), key=lambda row: row.interrupted), []
        for row in rows.values():
            waits.append(row.seconds_in("waiting"))
            for activity, part in _interruptions_waited_for(row, longest):
                seconds[activity] += part
                waits[-1] -= part
        moving = sum(waits) * of_all if layout.stages else min(waits) * len(waits) * of_least
        bubble = sum(waits) * in_bubble if layout.stages else 0.0
        seconds["communication"] += moving
        seconds["bubble"] += bubble
        seconds["waiting"] += sum(waits) - moving - bubble
        transfer[step] = moving / len(waits)
    return Waits({part: max(s, 0.0) for part, s in seconds.items()}, transfer)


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


def _interruptions_waited_for(row: Row, longest: Row) -> Iterator[tuple[str, float]]:
    if longest.interrupted <= row.interrupted:
        return
    behind = {a: max(longest.seconds_in(a) - row.seconds_in(a), 0.0) for a in names.INTERRUPTIONS}
    waited = min(row.seconds_in("waiting"), longest.interrupted - row.interrupted)
    for activity, seconds in behind.items():
        yield activity, waited * seconds / sum(behind.values())
