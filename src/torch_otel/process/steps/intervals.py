"""Arithmetic on stretches of time, each a start and an end."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import sub

from torch_otel.process.work import Span


class Cover:
    """The union of many spans, which can be asked about any stretch without going through them."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans = union(spans)
        self._starts, self._ends = [s[0] for s in self.spans], [s[1] for s in self.spans]
        self._before = list(accumulate(map(sub, self._ends, self._starts), initial=0.0))

    def within(self, start: float, end: float) -> float:
        first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
        if first >= last:
            return 0.0
        outside = max(start - self._starts[first], 0.0) + max(self._ends[last - 1] - end, 0.0)
        return max(self._before[last] - self._before[first] - outside, 0.0)

    def left_of(self, disjoint: list[Span], start: float, end: float) -> float:
        """How much of these spans, from `start` to `end`, it doesn't cover."""
        seconds = 0.0
        for first, last in disjoint:
            first, last = first if first > start else start, last if last < end else end
            if first < last:
                seconds += last - first - self.within(first, last)
        return seconds


def union(spans: Iterable[Span]) -> list[Span]:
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


def packed(spans: list[Span], cuts: list[float]) -> list[Span]:
    """Between each two cuts, one span as long as all those that lie wholly there."""
    found: list[Span] = []
    last_gap = -1
    for start, end in union(spans):
        gap = bisect_right(cuts, start)
        if gap < len(cuts) and end > cuts[gap]:
            found.append((start, end))
            gap = -1
        elif gap == last_gap:
            found[-1] = found[-1][0], found[-1][1] + end - start
        else:
            found.append((start, end))
        last_gap = gap
    return found
