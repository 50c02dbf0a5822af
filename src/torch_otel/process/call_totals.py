"""Counts, sizes and percentiles over every call, for a report that sees only some calls' spans."""

from __future__ import annotations

import heapq
import json
import math
from collections import Counter
from dataclasses import dataclass, field

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.process.work import Collective

MOST_WRITTEN = 64
_MOST_KEPT = 256
_BATCH = 1024
_BUCKETS_PER_E = 1 / math.log(1.03)
_SHORTEST_S, _LONGEST_S = 1e-7, 1e5


class Sketch:
    """Durations in buckets that are 3% wide, of which there are under 1,000. For one thread."""

    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0
        self._buckets: Counter[int] = Counter()

    def add(self, durations: list[float]) -> None:
        self.count += len(durations)
        self.seconds += sum(durations)
        if durations and not _SHORTEST_S <= min(durations) <= max(durations) <= _LONGEST_S:
            durations = [min(max(each, _SHORTEST_S), _LONGEST_S) for each in durations]
        self._buckets.update([round(log * _BUCKETS_PER_E) for log in map(math.log, durations)])

    def percentile(self, percent: int) -> float | None:
        """By nearest rank, to within 1.5%."""
        remaining = self.count * percent / 100
        for bucket in sorted(self._buckets):
            remaining -= self._buckets[bucket]
            if remaining <= 0:
                return float(f"{math.exp(bucket / _BUCKETS_PER_E):.4g}")
        return None


@dataclass(slots=True)
class _Tally:
    calls: int = 0
    errors: int = 0
    size: int = 0
    durations: list[float] = field(default_factory=list)
    """Not yet in the sketch."""
    sketch: Sketch = field(default_factory=Sketch)

    def fold(self) -> None:
        self.sketch.add(self.durations)
        self.durations = []


class CallTotals:
    """By operation, origin and the group's name on spans. Only our thread uses it."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str, str], _Tally] = {}

    def add_call(self, call: Collective) -> None:
        key = call.name, call.group.name, call.request.origin
        if (tally := self._tallies.get(key)) is None:
            if len(self._tallies) >= _MOST_KEPT:
                guard.dropped["series"] += 1
                return
            tally = self._tallies[key] = _Tally()
        tally.calls += 1
        tally.size += call.request.size

    def add_duration(self, call: Collective, seconds: float) -> None:
        if tally := self._tallies.get((call.name, call.group.name, call.request.origin)):
            tally.durations.append(seconds)
            if len(tally.durations) >= _BATCH:
                tally.fold()

    def add_error(self, call: Collective) -> None:
        if tally := self._tallies.get((call.name, call.group.name, call.request.origin)):
            tally.errors += 1

    def attributes(self) -> Attributes:
        """Those with the most calls."""
        busiest = heapq.nlargest(MOST_WRITTEN, self._tallies.items(), key=lambda e: e[1].calls)
        return {names.RUN_CALLS: [_text(*each) for each in busiest]} if busiest else {}


def _text(key: tuple[str, str, str], tally: _Tally) -> str:
    tally.fold()
    fields = {
        **dict(zip(("operation", "group", "origin"), key, strict=True)),
        "calls": tally.calls,
        "errors": tally.errors,
        "size": tally.size,
        "timed": tally.sketch.count,
        "seconds": round(tally.sketch.seconds, 9),
        **{f"p{percent}": tally.sketch.percentile(percent) for percent in (50, 95, 99)},
    }
    return json.dumps(fields, separators=(",", ":"))
