"""Where a step's time went.

Which stretches count toward which figure depends only on the order of a step's times. So that is
worked out as a `Formula`, which then holds for every step whose times come in the same order.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, count
from operator import itemgetter, sub

from msgspec import Struct

from torch_otel.model import names
from torch_otel.process.steps.activities import PRECEDENCE
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.intervals import overlap, split, union
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.work import Collective, Span

ACTIVITIES = (*PRECEDENCE, "other")
"""The order of `Figures.spent`. `preparing` is work on the batch, as between its arrival and its forward pass."""
_IN_STEP = ("evaluation", "first_batch")
_GC, _OTHER = ACTIVITIES.index("gc"), ACTIVITIES.index("other")
_PHASES_FROM = len(ACTIVITIES) + len(_IN_STEP) + 3


class Figures(Struct, gc=False):
    """One step's measurements, in seconds. On a device they are those of its compute stream."""

    start: float
    end: float
    duration: float
    """From start to end, less any evaluation in between."""
    gap: float | None
    spent: list[float]
    """By activity, as far as could be seen. They add up to the time from the last step's end."""
    phase_names: tuple[str, ...]
    phases: Sequence[float]
    """Each phase's whole length, with the waits inside it."""
    gc: float
    first_batch: float
    """The part of its wait for data that was for the first batch of a pass over a loader."""
    items: dict[str, float]
    on_device: bool
    anchor: tuple[str, int]
    """The group and sequence number of its last collective on its largest group."""
    unmeasured: str | None
    """Why the rest are None: waiting could not be told from work."""
    communication: float | None = None
    exposed: float | None = None
    device_idle: float | None = None
    rollout_wait: float = 0.0
    """The part of its rollouts in which it waited for other ranks."""


class Batch:
    """Steps in a row that have the same mode, and were all measured in the same way."""

    def __init__(self, mode: str, steps: Sequence[Figures]) -> None:
        self.mode, self.steps = mode, steps
        self.is_measured = not steps[0].unmeasured
        columns = zip(*[each.spent for each in steps], strict=True)
        self.spent: dict[str, Sequence[float]] = dict(zip(ACTIVITIES, columns, strict=True))
        """By activity, and then by step."""
        self.items: dict[str, float] = {}
        for step in steps:
            for unit, number in step.items.items():
                self.items[unit] = self.items.get(unit, 0) + number


class Lengths:
    """Measures the same spans in each step. A span's ends are known by their places among its times."""

    def __init__(self, spans: Iterable[Span], times: Sequence[float]) -> None:
        place = dict(zip(times, count()))
        # With one index, an `itemgetter` would give no tuple. So all begin with two empty spans.
        ends = [0, 0, 0, 0, *map(place.__getitem__, chain.from_iterable(spans))]
        self._starts, self._ends = itemgetter(*ends[::2]), itemgetter(*ends[1::2])

    def spans(self, times: Sequence[float]) -> list[Span]:
        return list(zip(self._starts(times), self._ends(times), strict=True))[2:]

    def each(self, times: Sequence[float]) -> list[float]:
        return list(map(sub, self._ends(times), self._starts(times)))[2:]


class Formula:
    """A step's figures, as sums of differences between its times."""

    def __init__(
        self,
        step: ClosedStep,
        previous_end: float | None,
        *,
        on_device: bool,
        times: Sequence[float] | None = None,
    ) -> None:
        """This uses up the step's ledger. `times` are in order, and take in all that its work has."""
        ledger, start, end = step.ledger, step.start, step.end
        self.calls = ledger.add(step.work, step.thread)
        self._on_device, self._has_gap = on_device, previous_end is not None
        self._unmeasured = ledger.unmeasured
        # Packed waits keep their lengths on the host, and not the marks that the device's come from.
        if ledger.compacted if on_device else ledger.has_device_calls:
            self._unmeasured = self._unmeasured or "no_device_timing"

        def in_step(spans: Iterable[Span]) -> list[Span]:
            return [(max(a, start), min(b, end)) for a, b in spans if a < end and b > start]

        since = start if previous_end is None else min(previous_end, start)
        parts = ledger.divide(since, start, end)
        waits = union(ledger.activities["waiting"])
        # Once the two kinds have been packed apart, they no longer line up.
        communication = in_step(union(ledger.in_flight + ([] if ledger.compacted else waits)))
        phases = {name: own for name, spans in ledger.phases.items() if (own := in_step(spans))}
        sums = [
            *parts.values(),
            *(in_step(union(ledger.activities.get(name, ()))) for name in _IN_STEP),
            in_step(waits),
            communication,
            split(waits, union(ledger.activities.get("rollout", ())))[0],
            *phases.values(),
        ]
        self.times = times or sorted({since, start, end, *chain(*chain(*sums), *waits)})
        # `other` is what is left, and where calls are many, several figures are just their sum.
        sums[_OTHER] = []
        places = {own: at for at, own in enumerate(dict.fromkeys(map(tuple, sums)))}
        spans = chain.from_iterable(places)
        self._sums = itemgetter(*(places[tuple(own)] for own in sums))
        self._phase_names, self._lengths = tuple(phases), Lengths(spans, self.times)
        self._totals = itemgetter(*accumulate(map(len, places), initial=0))
        self._bounds = itemgetter(*map(self.times.index, (since, start, end)))
        self._parts = parts
        if on_device:
            self._waits = Lengths(waits, self.times)
            self._communication = Lengths(communication, self.times)

    def activity_at(self, instant: float, times: Sequence[float]) -> str:
        """`instant` is on the host's clock, in the step that has these times."""
        if passed := bisect_right(times, instant):
            same = self.times[passed - 1]
            for activity, spans in self._parts.items():
                if any(first <= same < last for first, last in spans):
                    return activity
        return "other"

    def figures(
        self,
        times: Sequence[float],
        placed: Sequence[float],
        device: DeviceTimes,
        items: dict[str, float],
        anchor: tuple[str, int],
    ) -> Figures:
        """`placed` are when the device got to each of the host's `times`, or else the same."""
        totals = self._totals(list(accumulate(self._lengths.each(placed), initial=0.0)))
        sums = list(self._sums(list(map(sub, totals[1:], totals))))
        since, start, end = self._bounds(placed)
        sums[_OTHER] = max(end - since - sum(sums[:_OTHER]), 0.0)
        evaluation, first_batch, exposed, communication, rollout_wait = sums[
            len(ACTIVITIES) : _PHASES_FROM
        ]
        figures = Figures(
            start,
            end,
            end - start - evaluation,
            start - since if self._has_gap else None,
            sums[: len(ACTIVITIES)],
            self._phase_names,
            sums[_PHASES_FROM:],
            0.0,
            first_batch,
            items,
            self._on_device,
            anchor,
            self._unmeasured,
        )
        if self._unmeasured:
            return figures
        figures.exposed, figures.rollout_wait = exposed, rollout_wait
        figures.communication = communication if communication > exposed else exposed
        if self._on_device:
            host_since, _, host_end = self._bounds(times)
            idle = split(union(device.starved(host_since, host_end)), self._waits.spans(placed))[1]
            figures.device_idle = overlap(idle, since, end)
        return figures

    def add_collections(
        self, figures: Figures, collections: list[Span], times: Sequence[float], device: DeviceTimes
    ) -> None:
        """Of garbage. No thread runs meanwhile, so each lies within one activity, and takes time from it."""
        since, start, _ = self._bounds(times)
        for first, last in collections:
            if first >= since:
                at = ACTIVITIES.index(self.activity_at(first, times))
                seconds = (
                    device.place(last) - device.place(first) if self._on_device else last - first
                )
                figures.gc += seconds * (first >= start)
                if at > _GC:
                    seconds = min(seconds, figures.spent[at])
                    figures.spent[at] -= seconds
                    figures.spent[_GC] += seconds

    def communication_with(self, overlapped: list[Span], placed: Sequence[float]) -> float:
        """With the calls that a device timed beside its compute."""
        _, start, end = self._bounds(placed)
        return overlap(union(self._communication.spans(placed) + overlapped), start, end)


def measure(
    step: ClosedStep, previous_end: float | None, device: DeviceTimes
) -> tuple[Figures, Formula]:
    """For a step that we have as objects. `previous_end` is a host time."""
    on_device = step.on_device and device.reached >= step.end
    formula = Formula(step, previous_end, on_device=on_device)
    placed = device.place_all(formula.times) if on_device else formula.times
    last = anchor_of(formula.calls)
    anchor = (last.group.name, last.sequence) if last else ("", 0)
    figures = formula.figures(formula.times, placed, device, step.all_items(), anchor)
    if on_device and not figures.unmeasured:
        timed = [call for call in formula.calls if call.device_seconds]
        for call in timed:
            device.place_work(call)
        if timed:
            figures.communication = formula.communication_with([c.bounds() for c in timed], placed)
    return figures, formula


def anchor_of(calls: list[Collective]) -> Collective | None:
    """The last collective on the largest group."""
    best, size = None, 1
    for call in reversed(calls):
        if len(call.group.ranks) > size and call.sequence and call.name not in names.TRANSFERS:
            best, size = call, len(call.group.ranks)
    return best
