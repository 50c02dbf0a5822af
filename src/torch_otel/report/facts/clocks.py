"""How far hosts' clocks are apart. Only a drawing needs it: no verdict compares two clocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from statistics import median_low

_AGREE_WITHIN_NS = 10**6
"""The members of a collective end about this far apart on one clock."""


def offsets(ends: Iterable[dict[str | None, int]]) -> dict[str | None, int]:
    """Nanoseconds to take off each host's times, given when each host saw the same calls end."""
    ahead: dict[str | None, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for by_host in ends:
        (first, reference), *others = by_host.items()
        for host, end in others:
            ahead[first][host].append(end - reference)
            ahead[host][first].append(reference - end)
    found: dict[str | None, int] = {}
    for root in ahead:
        queue = [] if root in found else [root]
        found.setdefault(root, 0)
        for host in queue:
            for other in [each for each in ahead[host] if each not in found]:
                apart = median_low(ahead[host][other])
                found[other] = found[host] + (apart if abs(apart) > _AGREE_WITHIN_NS else 0)
                queue.append(other)
    return found
