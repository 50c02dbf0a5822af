"""Sets of ranks as short text: `0-3,8-64:8` is 0 to 3, and 8 to 64 in strides of 8."""

from __future__ import annotations

from collections.abc import Iterable

MOST_RANKS = 1 << 20


def pack(ranks: Iterable[int]) -> str:
    if isinstance(ranks, range) and ranks.step == 1 and len(ranks) > 2:
        return f"{ranks[0]}-{ranks[-1]}"  # the whole world, at no cost in its size
    ordered, parts, first = sorted(set(ranks)), [], 0
    while first < len(ordered):
        last = min(first + 1, len(ordered) - 1)
        stride = ordered[last] - ordered[first]
        while last + 1 < len(ordered) and ordered[last + 1] - ordered[last] == stride:
            last += 1
        if last - first < 2:
            parts.append(str(ordered[first]))
            first += 1
        else:
            parts.append(f"{ordered[first]}-{ordered[last]}" + (f":{stride}" if stride > 1 else ""))
            first = last + 1
    return ",".join(parts)


def unpack(text: str) -> list[int]:
    ranks: list[int] = []
    for part in filter(None, text.split(",")):
        bounds, _, stride = part.partition(":")
        first, _, last = bounds.partition("-")
        run = range(int(first), int(last or first) + 1, int(stride or 1))
        if len(ranks) + len(run) > MOST_RANKS:
            raise ValueError(f"more than {MOST_RANKS} ranks in {text[:40]!r}")
        ranks.extend(run)
    return ranks
