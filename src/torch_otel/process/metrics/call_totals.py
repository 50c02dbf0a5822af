"""Counts, sizes and percentiles over every call, for a report that sees only some calls' spans."""

from __future__ import annotations

import heapq
import json
import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.records import Attributes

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
        ordered, first = sorted(durations), 0
        while first < len(ordered):
            bucket = round(
                math.log(min(max(ordered[first], _SHORTEST_S), _LONGEST_S)) * _BUCKETS_PER_E
            )
            last = bisect_right(ordered, math.exp((bucket + 0.5) / _BUCKETS_PER_E), first + 1)
            self._buckets[bucket] += last - first
            first = last

    def percentile(self, percent: int) -> float | None:
        """By nearest rank, to within 1.5%."""
        remaining = self.count * percent / 100
        for bucket in sorted(self._buckets):
            remaining -= self._buckets[bucket]
            if remaining <= 0:
                return float(f"{math.exp(bucket / _BUCKETS_PER_E):.4g}")
        return None


@dataclass(slots=True)
class Tally:
    """Of the calls of one kind."""

    calls: int = 0
    errors: int = 0
    size: int = 0
    durations: list[float] = field(default_factory=list)

    def add(self, more: Tally) -> None:
        self.calls += more.calls
        self.errors += more.errors
        self.size += more.size
        self.durations += more.durations


class CallTotals:
    """By operation, origin and the group's name on spans. Only our thread uses it."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str, str], tuple[Tally, Sketch]] = {}

    def add(self, operation: str, group: str, origin: str, more: Tally) -> None:
        if (key := (operation, group, origin)) not in self._tallies:
            if len(self._tallies) >= _MOST_KEPT:
                guard.dropped["series"] += more.calls
                return
            self._tallies[key] = Tally(), Sketch()
        tally, sketch = self._tallies[key]
        tally.add(more)
        if len(tally.durations) >= _BATCH:
            sketch.add(tally.durations)
            tally.durations = []

    def attributes(self) -> Attributes:
        """Those with the most calls."""
        busiest = heapq.nlargest(MOST_WRITTEN, self._tallies.items(), key=lambda e: e[1][0].calls)
        return {names.RUN_CALLS: [_text(key, *each) for key, each in busiest]} if busiest else {}


def _text(key: tuple[str, str, str], tally: Tally, sketch: Sketch) -> str:
    sketch.add(tally.durations)
    tally.durations = []
    fields = {
        **dict(zip(("operation", "group", "origin"), key, strict=True)),
        "calls": tally.calls,
        "errors": tally.errors,
        "size": tally.size,
        "timed": sketch.count,
        "seconds": round(sketch.seconds, 9),
        **{f"p{percent}": sketch.percentile(percent) for percent in (50, 95, 99)},
    }
    return json.dumps(fields, separators=(",", ":"))
