"""Measures a step straight from the tape, where an earlier one had the same shape.

A loop repeats itself. If a step has the same sites as another, and its times come in the same order,
then the same `Formula` gives its figures, and it made the same calls. So it needs no objects.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from operator import itemgetter, lt

from torch_otel.model import names
from torch_otel.model.records import Group, StepEnded
from torch_otel.model.sites import WIDTH, CallSite, Entries, FetchSite, Site, WorkSite
from torch_otel.process.calls.tracking import Calls
from torch_otel.process.state import RankState
from torch_otel.process.steps.measuring import Formula, Lengths, anchor_of
from torch_otel.process.work import Collective, Span

_MOST_REMEMBERED = 100_000
"""Entries, in all the shapes that are known."""
_MOST_KNOWN = 256
"""Each epoch has shapes of its own, and even a small one takes 10 kB."""
_MOST_SEEN = 1024


class Shape:
    """What holds for every step that is like the one it was learned from.

    Places in a step's entries stand for its own sequence numbers and counts of batches.
    """

    def __init__(self, entries: Entries, previous_end: float, times: list[float]) -> None:
        self._sites, self._on_device = entries[::WIDTH], entries[-1].on_device
        moments = _moments(entries, previous_end)
        first_at = {time: at for at, time in reversed(list(enumerate(moments)))}
        self._pick = itemgetter(*map(first_at.__getitem__, times))
        self._spread = itemgetter(*_order(moments, times))
        record, alone = entries[-1], RankState(device_timing=False)
        alone.position = alone.position._replace(thread=record.thread)
        alone.take(entries)
        step, outside = alone.timeline.held[0], alone.timeline.outside
        self.formula = Formula(step, previous_end, on_device=record.on_device, times=times)
        self.trail = alone.trail.last_step
        self.has_work_outside = bool(outside)
        self.needs_objects = any(work.parent for work in outside)
        sites = list(zip(count(0, WIDTH), entries[::WIDTH]))
        self.fetches = [at for at, s in sites if type(s) is FetchSite and s.epoch is not None]
        self.issues = [at for at, s in sites if type(s) is CallSite and not entries[at + 2]]
        calls = [work for work in (*outside, *step.work) if type(work) is Collective]
        self.overlaps_on_device = any(c.request.on_device and not c.blocking for c in calls)
        self._learn_calls(entries, calls, times, on_device=record.on_device)

    def _learn_calls(
        self, entries: Entries, calls: list[Collective], times: list[float], *, on_device: bool
    ) -> None:
        sequence_at = {
            (entries[at], entries[at + 1], entries[at + 3]): at + 3 for at in self.issues
        }
        last = anchor_of(self.formula.calls)
        self._anchor = (last.group.name, sequence_at[last.key]) if last else None
        self._latest: dict[Group, int] = {}
        alike: dict[tuple[str, Group, str], list[Collective]] = defaultdict(list)
        for call in calls:
            alike[call.name, call.group, call.request.origin].append(call)
            self.needs_objects |= call.timing == "device" and not (on_device and call.blocking)
            if not call.is_transfer:
                self._latest[call.group] = sequence_at[call.key]
        self._kinds = []
        for kind, same in alike.items():
            timed: list[Span] = [(c.start, c.end) for c in same if c.timing != "launch"]
            size, on_host = sum(c.request.size for c in same), not same[0].request.on_device
            self.needs_objects |= any(c.request.on_device is on_host for c in same)
            self._kinds.append((kind, len(same), size, Lengths(timed, times), on_host))

    def times_of(self, entries: Entries, previous_end: float) -> Sequence[float] | None:
        """In order, if that step has this shape. It is quicker than sorting them."""
        if entries[::WIDTH] != self._sites or entries[-1].on_device != self._on_device:
            return None
        times: tuple[float, ...] = self._pick(moments := _moments(entries, previous_end))
        return times if self._spread(times) == moments and all(map(lt, times, times[1:])) else None

    def anchor(self, entries: Entries) -> tuple[str, int]:
        return (self._anchor[0], entries[self._anchor[1]]) if self._anchor else ("", 0)

    def count_calls(
        self, entries: Entries, times: Sequence[float], placed: Sequence[float], calls: Calls
    ) -> None:
        for kind, number, size, lengths, on_host in self._kinds:
            tally = calls.tallies[kind]
            tally.calls += number
            tally.size += size
            tally.durations += lengths.each(times if on_host else placed)
            if kind[0] in names.TRANSFERS:
                calls.state_of(kind[1]).has_transfers = True
        for group, at in self._latest.items():
            calls.state_of(group).issued = entries[at]


class Shapes:
    """Those that have come more than once. Only our thread uses it."""

    def __init__(self) -> None:
        self._known: dict[object, Shape | None] = {}
        self._seen: set[int] = set()
        self._remembered = 0
        self._last: Shape | None = None

    def of(self, entries: Entries, previous_end: float) -> tuple[Shape | None, Sequence[float]]:
        """For one step's entries, from the last one's end. Also gives its times, in order."""
        if self._last and (known := self._last.times_of(entries, previous_end)):
            return self._last, known
        times = sorted(set(moments := _moments(entries, previous_end)))
        key = tuple(entries[::WIDTH]), _order(moments, times), entries[-1].on_device
        shape = (
            self._known[key]
            if key in self._known
            else self._learn(key, entries, previous_end, times)
        )
        self._last = shape or self._last
        return shape, times

    def _learn(
        self, key: object, entries: Entries, previous_end: float, times: list[float]
    ) -> Shape | None:
        if (seen := hash(key)) not in self._seen:  # learning costs as much as objects do
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(seen)
            return None
        if self._remembered > _MOST_REMEMBERED or len(self._known) >= _MOST_KNOWN:
            self._known, self._seen, self._remembered = {}, set(), 0
        self._remembered += len(entries) // WIDTH
        self._known[key] = None
        if _stands_alone(entries, entries[-1]):
            shape = Shape(entries, previous_end, times)
            self._known[key] = None if shape.needs_objects else shape
        return self._known[key]


def _moments(entries: Entries, previous_end: float) -> tuple[float, ...]:
    return (0.0, previous_end, *entries[1::WIDTH], *entries[2::WIDTH])


def _order(moments: Sequence[float], times: list[float]) -> tuple[int, ...]:
    """Each one's place among the times."""
    return tuple(map(dict(zip(times, count())).__getitem__, moments))


def _stands_alone(entries: Entries, step: StepEnded) -> bool:
    """It is all one thread's, and all that began in it ended in it."""
    under_way: Counter[tuple[Site, float]] = Counter()
    for at in range(0, len(entries) - WIDTH, WIDTH):
        site, time, since = entries[at : at + 3]
        if not isinstance(site, Site) or site.thread is not step.thread:
            return False
        if type(site) in (CallSite, WorkSite):
            under_way[site, since or time] += -1 if since else 1
    return not any(under_way.values())
