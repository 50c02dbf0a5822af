"""Where a step's time went."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch_otel.model import names
from torch_otel.model.records import Collective, Operation, Pause, Phase, Timed
from torch_otel.process.timeline import ClosedStep

Span = tuple[float, float]


@dataclass(slots=True)
class Figures:
    duration: float
    gap: float | None
    phases: dict[str, float]
    gc: float
    items: dict[str, float]
    # The rest are None where some collective's duration is unknown.
    communication: float | None = None
    exposed: float | None = None
    own: dict[str, float] | None = None
    """The step and its gap by cause, less waiting for communication and for checkpoints."""


def measure(closed: ClosedStep, previous_end: float | None) -> Figures:
    start, end = closed.bounds()
    since = start if previous_end is None else min(previous_end, start)
    phases: list[Phase] = []
    collectives: list[Collective] = []
    pauses: dict[str, list[Span]] = {"gc": [], "wait": [], "evaluation": [], "checkpoint": []}
    for record in (*closed.before, *closed.records):
        if type(record) is Collective:
            collectives.append(record)
        elif not record.end:
            continue
        elif type(record) is Pause:
            pauses[record.name].append(record.bounds())
        elif type(record) is Phase and record.start >= closed.step.start:
            phases.append(record)
        elif type(record) is Operation and record.name.startswith("checkpoint"):
            pauses["checkpoint"].append(record.bounds())

    totals: dict[str, float] = {}
    for phase in phases:
        if (length := _length(phase)) > 0:
            totals[phase.name] = totals.get(phase.name, 0.0) + length
    inferred = {"samples": closed.step.inferred_samples} if closed.step.inferred_samples else {}
    figures = Figures(
        duration=end - start - overlap(pauses["evaluation"], start, end),
        gap=None if previous_end is None else start - since,
        phases=totals,
        gc=overlap(pauses["gc"], start, end),
        items={**inferred, **closed.step.items},
    )
    if closed.shed or any(c.timing == "launch" and c.device_backend for c in collectives):
        return figures

    timed = [c for c in collectives if c.end and c.timing != "launch"]
    busy = union([c.device_span or (c.start, c.end) for c in timed])
    blocked = busy  # the common case, and much the cheapest: every collective blocks its caller
    if pauses["wait"] or not all(c.blocking for c in timed):
        waits = [c.bounds() for c in timed if c.blocking]
        blocked = union(waits + pauses["wait"] + _gradient_waits(phases, timed))
    figures.communication = overlap(busy, start, end)
    figures.exposed = min(overlap(blocked, start, end), figures.communication)

    set_aside = pauses["checkpoint"] + pauses["evaluation"]
    idle = union(blocked + set_aside) if set_aside else blocked
    excluded = union(idle + pauses["gc"]) if pauses["gc"] else idle
    own = dict.fromkeys(names.CAUSES, 0.0)
    for phase in phases:
        own[phase.name] += _length(phase) - overlap(excluded, *phase.bounds())
    working = end - since - overlap(excluded, since, end)
    own["other"] = max(0.0, working - sum(own.values()))
    own["gc"] = end - since - overlap(idle, since, end) - working if pauses["gc"] else 0.0
    figures.own = own
    return figures


def union(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    reach = float("-inf")
    for span in sorted(spans):
        if span[0] > reach:
            merged.append(span)
            reach = span[1]
        elif span[1] > reach:
            reach = span[1]
            merged[-1] = (merged[-1][0], reach)
    return merged


def overlap(disjoint: Iterable[Span], start: float, end: float) -> float:
    return sum(
        [
            (b if b < end else end) - (a if a > start else start)
            for a, b in disjoint
            if a < end and b > start
        ],
        0.0,
    )


def _length(record: Timed) -> float:
    start, end = record.bounds()
    return end - start


def _gradient_waits(phases: list[Phase], collectives: list[Collective]) -> list[Span]:
    """DDP waits in C++, out of sight: from when it issues its last bucket until all are done."""
    waits = []
    for phase in phases:
        if phase.name == "backward":
            buckets = [
                c.bounds()
                for c in collectives
                if c.origin == "ddp" and phase.start <= c.start <= phase.end
            ]
            if buckets:
                waits.append((max(start for start, _ in buckets), max(end for _, end in buckets)))
    return waits
