"""Arithmetic on stretches of time, each a start and an end."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

from torch_otel.process.work import Span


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


def split(whole: list[Span], cover: list[Span]) -> tuple[list[Span], list[Span]]:
    """What `cover` takes of `whole`, and what it leaves. Each is disjoint and in order."""
    taken, left, at = list[Span](), list[Span](), 0
    for start, end in whole:
        while at < len(cover) and (first := cover[at][0]) < end:
            last = cover[at][1]
            if last > start and last > first:
                if first > start:
                    left.append((start, first))
                    start = first
                taken.append((start, min(last, end)))
                start = last
                if last >= end:
                    break
            at += 1
        if start < end:
            left.append((start, end))
    return taken, left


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
