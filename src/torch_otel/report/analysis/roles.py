"""What a group is for, judged by its traffic. It serves where no library has said."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping

from torch_otel.model import names
from torch_otel.model.outline import Outline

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


def pipelines(outlines: Mapping[int, Outline]) -> list[tuple[list[int], set[str]]]:
    """Each pipeline's ranks in the order of their stages, and the groups that carry its transfers.

    The first stage sends before it has received anything. Every other stage receives, computes,
    and passes on to the rank that it first sends to.
    """
    successor: dict[int, int] = {}
    heads, relays, groups = [], set[int](), defaultdict[int, set[str]](set)
    for rank, outline in outlines.items():
        transfers = [call for call in outline.calls if call[0].operation in names.TRANSFERS]
        groups[rank].update(request.group for request, *_ in transfers)
        send = next((call for call in transfers if call[0].operation == "send"), None)
        if send is None or send[0].peer is None:
            continue
        successor[rank] = send[0].peer
        received = _first_received(outline)
        if received is None or received >= send[2]:
            heads.append(rank)
        elif send[2] - received >= _LEAST_COMPUTE_SHARE * outline.seconds / len(transfers):
            relays.add(rank)
    chains = []
    for head in heads:
        chain = [head]
        while (following := successor.get(chain[-1])) in relays and following not in chain:
            chain.append(following)
        if len(chain) > 1 and following in chain:  # the last stage sends gradients back
            chains.append((chain, set().union(*(groups[rank] for rank in chain))))
    return chains


def _first_received(outline: Outline) -> float | None:
    calls = outline.calls
    ends = [end for request, _, _, end in calls if request.operation == "recv" and end is not None]
    for _, end, waited in outline.waits:
        if any(calls[index][0].operation == "recv" for index in waited):
            ends.append(end)
    return min(ends, default=None)
