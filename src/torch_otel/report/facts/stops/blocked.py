"""Who waits for whom in a job that has stopped."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report.collected.run import TRANSFERS, Run, Stall, Waiting
from torch_otel.report.facts.stops.endings import standing_error, standing_stalls, timed_out


class Waits(NamedTuple):
    """The job's last known state. Every operation in `waiting` is a key of `absent`."""

    stalls: dict[int, Stall]
    """By rank, the stall that it never came out of."""
    waiting: dict[int, Waiting]
    """By rank, the operation that it is held at."""
    absent: dict[Waiting, set[int]]
    """By operation, the members that have not arrived."""


def of(run: Run, patience: float) -> Waits:
    """A call whose connection broke counts as a wait if it lasted `patience` seconds before any Ctrl-C."""
    stalls = standing_stalls(run)
    held = _held(run, stalls, patience)
    waiting = {rank: calls[0] for rank, calls in held.items()}

    @functools.cache
    def absent(call: Waiting, waiter: int | None) -> set[int]:
        return _absent(run, call, waiter, held, stalls)

    def absent_from(call: Waiting, waiter: int) -> set[int]:
        return absent(call, waiter if call.operation in TRANSFERS else None)

    # One wait on a device can be for many calls, and we can't see which of those are complete.
    for rank, calls in held.items():
        if calls[0].device:
            missed = [call for call in calls if absent_from(call, rank)]
            at_origin = [call for call in missed if absent_from(call, rank) - held.keys()]
            waiting[rank] = (at_origin or missed or calls)[0]
    return Waits(stalls, waiting, {call: absent_from(call, rank) for rank, call in waiting.items()})


def _held(run: Run, stalls: dict[int, Stall], patience: float) -> dict[int, list[Waiting]]:
    """The operations that each rank has got to and that didn't end, first the one it is held at."""
    held = {
        number: stall.in_flight
        for number, stall in stalls.items()
        if stall.in_flight and stall.device != "computing"
    }
    failed = {n: call for n, rank in run.ranks.items() if (call := standing_error(rank))}
    # After Ctrl-C a healthy call waits for as long as an interrupted peer takes to exit.
    interrupts = (rank.interrupted for rank in run.ranks.values())
    ctrl_c = min((span.start for span in interrupts if span), default=float("inf"))
    for number, call in failed.items():
        waited = max(min(call.end, ctrl_c) - call.start, 0) / 1e9
        if number not in stalls and (timed_out(call) or waited >= patience):
            found = call.attributes
            group, sequence = str(found.get(names.GROUP)), found.get(names.SEQUENCE, 0)
            held[number] = [Waiting(call.name, group, sequence, found.get(names.PEER))]
    return held


def _absent(
    run: Run,
    call: Waiting,
    waiter: int | None,
    held: dict[int, list[Waiting]],
    stalls: dict[int, Stall],
) -> set[int]:
    if call.operation in TRANSFERS:
        if call.peer is None:
            return run.members[call.group].difference([waiter])
        met = any(
            c.peer == waiter and c.operation in TRANSFERS and c.operation != call.operation
            for c in held.get(call.peer, ())
        )
        return set() if met else {call.peer}

    def arrived(member: int) -> bool:
        stall = stalls.get(member)
        if stall and call.device and call.group in stall.arrived:
            return stall.arrived[call.group] >= call.sequence
        for held_at in held.get(member, ())[:1]:
            same_count = held_at.group == call.group and held_at.operation not in TRANSFERS
            if same_count and held_at.sequence >= call.sequence:
                return True
        if stall is None:
            return False
        # A device runs its queue in order, so a call that was only issued has not arrived.
        reached = stall.completed.get(call.group) if call.device else None
        return (stall.issued.get(call.group, 0) if reached is None else reached) >= call.sequence

    return {member for member in run.members[call.group] if not arrived(member)}
