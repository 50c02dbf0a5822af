"""How each rank's data ends: in a stall, in a failed collective, or with no word at all."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report.load.otlp import Span
from torch_otel.report.load.run import Rank, Run, Stall


def standing_stall(rank: Rank) -> Stall | None:
    """Its last stall, unless the rank went on afterwards."""
    stall = rank.stall
    if stall is None or rank.went_on_at > stall.span.end:
        return None
    finished = rank.exit and rank.exit.error is None and not (standing_error(rank) or rank.stop)
    return None if finished else stall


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
