"""Plans the spans below one `rank N` span: which are kept, and under which parent."""

from __future__ import annotations

import heapq
from collections.abc import Callable

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.records import Attributes, Collective, Pause, Phase, Timed
from torch_otel.process import attributes
from torch_otel.process.spans import Planned

MOST_SPANS = 512
"""That one rank writes to one trace."""


def unwritten(records: list[Timed]) -> list[Timed]:
    return [
        r
        for r in records
        if not r.written and type(r) is not Pause and not (type(r) is Phase and r.end == r.start)
    ]


def keep(records: list[Timed], room: int, lane: Planned, shed: int = 0) -> list[Timed]:
    """The failed and the longest that fit. The lane says how many did not."""
    for record in records:
        record.written = True
    room = max(room, 0)
    if omitted := shed + max(0, len(records) - room):
        lane.attributes[names.SPANS_OMITTED] = omitted
        guard.dropped["spans"] += omitted
    if len(records) <= room:
        return records
    return heapq.nlargest(room, records, key=_worth)


def children(
    lane: Planned, records: list[Timed], common: Attributes, new_id: Callable[[], int]
) -> list[tuple[Timed, Planned]]:
    """Each record goes under the innermost phase or operation that was running when it began."""
    planned = []
    around: list[tuple[float, int]] = []
    for record in sorted(records, key=lambda r: (r.start, isinstance(r, Collective))):
        while around and around[-1][0] <= record.start:
            around.pop()
        parent_id = around[-1][1] if around and type(record) is not Phase else lane.span_id
        plan = Planned(record.name, lane.trace_id, new_id(), parent_id, 0, 0, common)
        plan.forced = lane.forced
        planned.append((record, plan))
        if not isinstance(record, Collective):
            around.append((record.end or float("inf"), plan.span_id))
    return planned


def complete(record: Timed, plan: Planned, now: float) -> Planned:
    """Fill in a child's times and attributes. Unfinished, a collective shows only its launch."""
    plan.start, plan.end = record.bounds()
    if not record.end:
        plan.end = record.start if isinstance(record, Collective) else now
    plan.attributes = {**attributes.of_record(record), **plan.attributes}
    plan.failure = record.failure
    plan.events = getattr(record, "events", ())
    plan.omitted_events_attribute = getattr(record, "omitted_events_attribute", None)
    return plan


def _worth(record: Timed) -> tuple[bool, bool, float]:
    start, end = record.bounds()
    return record.failure is not None, not isinstance(record, Collective | Phase), end - start
