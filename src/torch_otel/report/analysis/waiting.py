"""Says what ranks were waiting for. A rank can't know: it takes its peers' figures for the same step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.outline import Outline, Request
from torch_otel.report.analysis.layout import Layout
from torch_otel.report.load.run import Row


class Waits(NamedTuple):
    """From the steps that several ranks have."""

    shares: dict[str, float]
    """Of all waiting, by the part of the budget that it belongs to. Empty if that is unknown."""
    transfer: dict[int, float]
    """By step, the seconds that even the last rank to arrive waited for collectives."""


def split(
    by_step: Mapping[int, Mapping[int, Row]], layout: Layout, traced: list[dict[int, Outline]]
) -> Waits:
    seconds: dict[str, float] = defaultdict(float)
    transfer = {}
    in_bubble = _share_for_stages(traced) if layout.stages else 0.0
    for step, rows in by_step.items():
        if len(rows) < 2 or not all(row.pauses for row in rows.values()):
            continue
        by_stage = defaultdict(list)
        longest = max(rows.values(), key=lambda row: row.interrupted)
        for rank, row in rows.items():
            waited = row.seconds_in("waiting")
            if longest.interrupted:
                for activity, part in _interruptions_waited_for(row, longest):
                    seconds[activity] += part
                    waited -= part
            by_stage[layout.stages.get(rank)].append(waited)
        least = sum(min(each) * len(each) for each in by_stage.values())
        seconds["waiting"] += sum(map(sum, by_stage.values())) - least
        seconds["bubble"] += least * in_bubble
        seconds["communication"] += least * (1 - in_bubble)
        transfer[step] = least * (1 - in_bubble) / len(rows)
    total = sum(seconds.values())
    return Waits({part: max(s, 0.0) / total for part, s in seconds.items() if total > 0}, transfer)


def exposed(outline: Outline) -> Iterator[tuple[Request, float]]:
    """Each wait whose calls are known: the last of them, and the wait's seconds."""
    for start, end, calls in outline.waits:
        if calls:
            yield outline.calls[max(calls)][0], end - start


def _interruptions_waited_for(row: Row, longest: Row) -> Iterator[tuple[str, float]]:
    behind = {a: max(longest.seconds_in(a) - row.seconds_in(a), 0.0) for a in names.INTERRUPTIONS}
    waited = min(row.seconds_in("waiting"), longest.interrupted - row.interrupted)
    for activity, seconds in behind.items() if waited > 0 else ():
        yield activity, waited * seconds / sum(behind.values())


def _share_for_stages(traced: list[dict[int, Outline]]) -> float:
    """Of the waiting in a pipeline, the share that is for another stage and not for a collective."""
    waits = [wait for step in traced for outline in step.values() for wait in exposed(outline)]
    total = sum(seconds for _, seconds in waits)
    for_stages = sum(seconds for call, seconds in waits if call.operation in names.TRANSFERS)
    return for_stages / total if total > 0 else 1.0
