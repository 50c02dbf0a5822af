"""How each rank's data ends: in a stall, in a failed collective, or with no word at all."""

from __future__ import annotations

import re

from torch_otel.model import names
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import TRANSFERS, Rank, Run, Stall, Waiting

WORKER_DIED = re.compile(
    r"DataLoader worker \(pid.*?\) (is killed by signal: \w+( fault| error)?|exited unexpectedly)"
)
"""Torch raises this from a signal handler, so it can surface anywhere, even inside a collective."""


def standing_stall(rank: Rank) -> Stall | None:
    """Its last stall, unless the rank went on afterwards."""
    stall = rank.stall
    if stall is None or rank.went_on_at > stall.span.end:
        return None
    finished = rank.exit and rank.exit.error is None and not (standing_error(rank) or rank.stop)
    return None if finished else stall


def standing_stalls(run: Run) -> dict[int, Stall]:
    """By rank, the stall that it never came out of.

    Aborting a communicator frees the streams that waited for it, so their ranks seem to go on. They
    didn't, if a peer that they waited for is still short of the call.
    """
    left = {number: rank.stall for number, rank in run.ranks.items() if rank.stall}
    found = {number: stall for number, stall in left.items() if standing_stall(run.ranks[number])}
    standing: dict[int, Stall] = {}
    least_arrived: dict[str, int] = {}

    def was_never_met(call: Waiting, stall: Stall) -> bool:
        if call.operation not in TRANSFERS:
            return least_arrived.get(call.group, call.sequence) < call.sequence
        return call.peer in standing and standing[call.peer].span.start < stall.span.end

    while found:  # each round follows the waits one rank further
        standing |= found
        for number, stall in found.items():
            del left[number]
            for group, arrived in stall.arrived.items():
                least_arrived[group] = min(arrived, least_arrived.get(group, arrived))
        found = {
            number: stall
            for number, stall in left.items()
            if any(call.device and was_never_met(call, stall) for call in stall.in_flight)
        }
    return standing


def standing_error(rank: Rank) -> Span | None:
    """Its last failed collective, unless the rank went on afterwards."""
    call = rank.failed_call
    return call if call is not None and rank.went_on_at <= call.end else None


def timed_out(call: Span) -> bool:
    message = (call.error or "").lower()
    return (
        "timed out" in message
        or "timeout" in message
        or "failed to pass monitoredbarrier" in message
    )


def lost_peers(run: Run) -> set[int]:
    """The other ends of broken connections that saw none break themselves."""
    peers: set[int] = set()
    for rank in run.ranks.values():
        call = standing_error(rank)
        if call and not timed_out(call) and run.came_before_any_signal(call.end):
            peer = call.attributes.get(names.PEER)
            peers |= run.members[str(call.attributes.get(names.GROUP))] if peer is None else {peer}
    return {
        n
        for n in peers
        if n not in run.ranks or not (standing_error(run.ranks[n]) or run.ranks[n].stop)
    }


def without_exit(run: Run) -> list[int]:
    """The ranks that are still running, or were killed with no launcher to say so."""
    return [
        n
        for n, rank in run.ranks.items()
        if not (rank.exit or rank.stop) and rank.exit_code is None
    ]
