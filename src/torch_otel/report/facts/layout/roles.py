"""What a group is for, judged by its traffic. It serves where no library has said."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.outline import Outline

_NEVER = float("inf")
_LEAST_BYTES = 256
"""Smaller collectives carry losses, norms and votes, which any kind of group exchanges."""
_LEAST_COMPUTE_SHARE = 0.02
"""Between receiving and passing on, a stage computes for this much of the step's time per transfer."""


def of_collectives(outline: Outline) -> dict[str, str]:
    """By group, from one rank's step. A group that fits no role is left out."""
    phases = sorted(outline.phases, key=lambda phase: phase[1])
    starts = [start for _, start, _ in phases]
    traffic: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    origins: dict[str, set[str]] = defaultdict(set)
    for request, _, start, _ in outline.calls:
        origins[request.group].add(request.origin)
        if request.size >= _LEAST_BYTES and request.operation not in names.TRANSFERS:
            kind, _, end = (
                phases[place - 1] if (place := bisect_right(starts, start)) else ("", 0, 0)
            )
            traffic[request.group][
                request.operation, kind.partition(".")[0] if start < end else ""
            ] += 1
    found = {group: _role(traffic[group], origins[group]) for group in origins}
    return {group: role for group, role in found.items() if role}


def _role(calls: Counter[tuple[str, str]], origins: set[str]) -> str | None:
    """`calls` counts each operation by the phase that issued it."""
    operations = {operation for operation, _ in calls}
    sharded = {"all_gather", "reduce_scatter"} <= operations
    if "fsdp" in origins or "deepspeed" in origins:
        return "sharded_data" if operations & {"all_gather", "reduce_scatter"} else "data"
    if origins & {"ddp", "torchrec"}:
        return "data"
    # Only a layer that is split between ranks needs its partial results summed again and again.
    reduced_forward = calls["all_reduce", "forward"] + calls["reduce_scatter", "forward"]
    in_backward = sum(count for (_, phase), count in calls.items() if phase == "backward")
    if reduced_forward >= 2 and in_backward:
        return "tensor"
    if calls["all_to_all", "forward"] >= 2 and calls["all_to_all", "backward"]:
        return "expert"
    if sharded:
        return "sharded_data"
    return "data" if "all_reduce" in operations and not reduced_forward else None


class Pipelines(NamedTuple):
    """What a job's transfers show."""

    chains: list[tuple[list[int], set[str]]]
    """Each whole pipeline's ranks in the order of their stages, and the groups that carry its transfers."""
    links: list[tuple[int, int]]
    """The pairs of ranks that pass activations or gradients. Empty unless some rank acts as a stage."""


def pipelines(outlines: Mapping[int, Outline]) -> Pipelines:
    """The first stage sends before it has received anything.

    Every other stage receives, computes, and passes on to the rank that it first sends to.
    """
    firsts = {rank: _first_transfers(outline) for rank, outline in outlines.items()}
    # In a ring, as for context parallelism, every member sends before it has received.
    carriers = {
        group
        for by_group in firsts.values()
        for group, first in by_group.items()
        if not first.sent <= first.received < _NEVER
    }
    successor: dict[int, int] = {}
    heads, relays = [], set[int]()
    for rank, by_group in firsts.items():
        own = [first for group, first in by_group.items() if group in carriers]
        earliest = min(own, key=lambda first: first.sent, default=None)
        if earliest is None or earliest.peer is None:
            continue
        successor[rank] = earliest.peer
        computed = earliest.sent - min(first.received for first in own)
        if computed <= 0:
            heads.append(rank)
        elif computed >= _LEAST_COMPUTE_SHARE * outlines[rank].seconds / sum(f.count for f in own):
            relays.add(rank)
    chains = []
    for head in heads:
        chain = [head]
        while (following := successor.get(chain[-1])) in relays and following not in chain:
            chain.append(following)
        if len(chain) > 1 and following in chain:  # the last stage sends gradients back
            chains.append((chain, {g for rank in chain for g in firsts[rank] if g in carriers}))
    sends_back = any(successor.get(successor[rank]) == rank for rank in relays)
    links = [
        (rank, partner)
        for rank, by_group in firsts.items()
        for group in by_group.keys() & carriers
        for partner in by_group[group].partners
    ]
    return Pipelines(chains, links if sends_back else [])


@dataclass(slots=True)
class _Transfers:
    """One rank's in one group: when it first sent and to whom, and when it first had received."""

    sent: float = _NEVER
    peer: int | None = None
    received: float = _NEVER
    count: int = 0
    partners: set[int] = field(default_factory=set)


def _first_transfers(outline: Outline) -> dict[str, _Transfers]:
    found: dict[str, _Transfers] = defaultdict(_Transfers)
    awaited = {index: end for _, end, waited in reversed(outline.waits) for index in waited}
    for index, (request, _, start, end) in enumerate(outline.calls):
        if request.operation in names.TRANSFERS:
            first = found[request.group]
            first.count += 1
            if request.peer is not None:
                first.partners.add(request.peer)
            if request.operation == "recv":
                first.received = min(first.received, end or _NEVER, awaited.get(index, _NEVER))
            elif start < first.sent:
                first.sent, first.peer = start, request.peer
    return found
