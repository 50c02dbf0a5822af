"""Plans the spans below one `rank N` span: which are kept, and under which parent."""

from __future__ import annotations

import heapq
from collections.abc import Callable

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.records import Attributes, Thread
from torch_otel.process.spans import attributes
from torch_otel.process.spans.writer import Planned
from torch_otel.process.work import SHOWN_ANYWHERE, Collective, Work

MOST_SPANS = 512
"""That one rank writes to one trace."""


def unwritten(all_work: list[Work], driver: Thread | None) -> list[Work]:
    """Waits and pauses have no spans, and nor do the phases of a model that another thread trains."""
    return [
        work
        for work in all_work
        if not work.written
        and (
            work.kind in SHOWN_ANYWHERE
            or (work.kind == "phase" and work.thread is driver and work.end != work.start)
        )
    ]


def keep(all_work: list[Work], room: int, lane: Planned, shed: int = 0) -> list[Work]:
    """The failed and the longest that fit. The lane says how many did not."""
    for work in all_work:
        work.written = True
    room = max(room, 0)
    if omitted := shed + max(0, len(all_work) - room):
        lane.attributes[names.SPANS_OMITTED] = omitted
        guard.dropped["spans"] += omitted
    if len(all_work) <= room:
        return all_work
    return heapq.nlargest(room, all_work, key=_worth)


def children(
    lane: Planned, all_work: list[Work], common: Attributes, new_id: Callable[[], int]
) -> list[tuple[Work, Planned]]:
    """Each goes under the innermost work that its own thread was running when it began."""
    planned = []
    running: dict[Thread, list[tuple[float, int]]] = {}
    for work in sorted(
        all_work, key=lambda w: (w.start, w.kind != "phase", w.kind == "collective")
    ):
        around = running.setdefault(work.thread, [])
        while around and around[-1][0] <= work.start:
            around.pop()
        parent_id = around[-1][1] if around and work.kind != "phase" else lane.span_id
        plan = Planned(work.name, lane.trace_id, new_id(), parent_id, 0, 0, common)
        plan.forced = lane.forced
        planned.append((work, plan))
        if not isinstance(work, Collective):
            around.append((work.end or float("inf"), plan.span_id))
    return planned


def complete(work: Work, plan: Planned, driver: Thread | None, now: float) -> Planned:
    """Fill in a child's times and attributes. Unfinished, a collective shows only its launch."""
    plan.start, plan.end = work.bounds()
    if not work.end:
        plan.end = plan.start if isinstance(work, Collective) else now
    plan.attributes = {**attributes.of_work(work, driver), **plan.attributes}
    plan.failure, plan.events = work.failure, work.events
    plan.omitted_events_attribute = work.omitted_events_attribute
    return plan


def _worth(work: Work) -> tuple[bool, bool, float]:
    start, end = work.bounds()
    return work.failure is not None, work.kind == "operation", end - start
