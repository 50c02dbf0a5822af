"""Who waits for whom in a job that has stopped."""

from __future__ import annotations

from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report.analysis.endings import standing_error, standing_stall, timed_out
from torch_otel.report.load.run import TRANSFERS, Run, Stall, Waiting


class Waits(NamedTuple):
    """The job's last known state. Every operation in `waiting` is a key of `absent`."""

    stalls: dict[int, Stall]
    """By rank, the stall that it never came out of."""
    waiting: dict[int, Waiting]
    """By rank, the operation that it is held at."""
    absent: dict[Waiting, set[int]]
    """By operation, the members that have not arrived."""


def of(run: Run, patience: float) -> Waits:
    """A call whose connection broke counts as a wait if it had lasted `patience` seconds."""
    stalls = {n: stall for n, rank in run.ranks.items() if (stall := standing_stall(rank))}
    waiting = _waiting(run, stalls, patience)
    a_waiter = {call: rank for rank, call in waiting.items()}
    absent = {call: _absent(run, call, rank, waiting, stalls) for call, rank in a_waiter.items()}
    return Waits(stalls, waiting, absent)


def _waiting(run: Run, stalls: dict[int, Stall], patience: float) -> dict[int, Waiting]:
    """The operation that each rank is held at: the first that it issued and that didn't end."""
    waiting = {number: stall.in_flight[0] for number, stall in stalls.items() if stall.in_flight}
    failed = {n: call for n, rank in run.ranks.items() if (call := standing_error(rank))}
    for number, call in failed.items():
        if number not in stalls and (timed_out(call) or call.seconds >= patience):
            found = call.attributes
            waiting[number] = Waiting(
                call.name,
                str(found.get(names.GROUP)),
                found.get(names.SEQUENCE, 0),
                found.get(names.PEER),
            )
    return waiting


def _absent(
    run: Run, call: Waiting, waiter: int, waiting: dict[int, Waiting], stalls: dict[int, Stall]
) -> set[int]:
    if call.operation in TRANSFERS:
        if call.peer is None:
            return run.members[call.group] - {waiter}
        theirs = stalls[call.peer].in_flight if call.peer in stalls else [waiting.get(call.peer)]
        met = any(
            c and c.peer == waiter and c.operation in TRANSFERS and c.operation != call.operation
            for c in theirs
        )
        return set() if met else {call.peer}

    def arrived(member: int) -> bool:
        held_at = waiting.get(member)
        if held_at and held_at.group == call.group and held_at.sequence >= call.sequence:
            return True
        if member not in stalls:
            return False
        # A device runs its queue in order, so a call that was only issued has not arrived.
        stall = stalls[member]
        reached = stall.completed.get(call.group) if call.device else None
        return (stall.issued.get(call.group, 0) if reached is None else reached) >= call.sequence

    return {member for member in run.members[call.group] if not arrived(member)}
