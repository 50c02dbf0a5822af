"""Which ranks share a host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from torch_otel.report.collected.run import Run


def of(run: Run, ranks: Collection[int]) -> list[str]:
    return sorted({host for r in ranks if r in run.ranks and (host := run.ranks[r].host)})


def ranks_by_host(run: Run) -> dict[str, list[int]]:
    found = defaultdict(list)
    for number, rank in sorted(run.ranks.items()):
        if rank.host:
            found[rank.host].append(number)
    return dict(found)


def wholly_within(run: Run, ranks: Collection[int]) -> list[str]:
    """The hosts that have several ranks, all of them among these."""
    chosen = set(ranks)
    by_host = ranks_by_host(run).items()
    return [host for host, own in by_host if len(own) > 1 and chosen.issuperset(own)]
