"""Finds the ranks that a stuck job is waiting for."""

from __future__ import annotations

from statistics import median

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.finding import Finding, hosts, who
from torch_otel.report.otlp import Span
from torch_otel.report.run import TRANSFERS, Rank, Run, Stall, Waiting

_MOST_STACKS = 4
_LONG_WAIT_S, _LONG_WAIT_STEPS = 3.0, 5


def standing_stall(rank: Rank) -> Stall | None:
    """Its last stall, unless the rank went on afterwards."""
    stall = rank.stall
    if stall is None or rank.went_on_at > stall.span.end:
        return None
    finished = rank.exit and rank.exit.error is None and not standing_error(rank)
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


def find(run: Run) -> list[Finding]:
    stalls = {n: stall for n, rank in run.ranks.items() if (stall := standing_stall(rank))}
    waiting = _waiting(run, stalls)
    if not waiting:
        return [_stuck_elsewhere(run, stalls)] if stalls else []
    absent = {call: _absent(run, call, rank, waiting, stalls) for rank, call in _distinct(waiting)}
    awaited = set().union(*absent.values())
    if not awaited:
        return [_not_completed(run, waiting, stalls)]
    # A rank that is itself waiting for an absent rank only passes the wait on.
    origins = {rank for rank in awaited if rank not in waiting}
    if not origins and (
        dead_end := {r: c for r, c in waiting.items() if r in awaited and not absent[c]}
    ):
        return [
            _not_completed(
                run, {r: c for r, c in waiting.items() if c in dead_end.values()}, stalls
            )
        ]
    origins = origins & stalls.keys() or origins & run.ranks.keys() or origins
    return [_not_arrived(run, origins or awaited, absent, waiting, stalls, deadlock=not origins)]


def _waiting(run: Run, stalls: dict[int, Stall]) -> dict[int, Waiting]:
    """The operation that each rank is held at: the first that it issued and that didn't end."""
    waiting = {number: stall.in_flight[0] for number, stall in stalls.items() if stall.in_flight}
    failed = {n: call for n, rank in run.ranks.items() if (call := standing_error(rank))}
    patience = _patience(run, list(failed.values()))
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


def _patience(run: Run, failed: list[Span]) -> float:
    """How long a call whose connection broke must have waited to have been stuck.

    The first timeout breaks the others' connections, and so does Ctrl-C.
    """
    if timeouts := [call.seconds for call in failed if timed_out(call)]:
        return min(timeouts) / 2
    if not any(rank.interrupted for rank in run.ranks.values()):
        return float("inf")
    steps = [seconds for rank in run.ranks.values() for seconds in rank.traced.values()]
    return max(_LONG_WAIT_S, _LONG_WAIT_STEPS * median(steps or [0]))


def _distinct(waiting: dict[int, Waiting]) -> list[tuple[int, Waiting]]:
    return [(rank, call) for call, rank in {call: rank for rank, call in waiting.items()}.items()]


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


def _not_arrived(
    run: Run,
    origins: set[int],
    absent: dict[Waiting, set[int]],
    waiting: dict[int, Waiting],
    stalls: dict[int, Stall],
    *,
    deadlock: bool,
) -> Finding:
    missed = next(call for call, ranks in absent.items() if ranks & origins)
    waiters = [rank for rank, call in waiting.items() if call == missed]
    evidence = [f"{words.sentence(words.rank_list(waiters))} arrived there and waited."]
    for call, ranks in list(absent.items())[:8]:
        if call != missed and ranks:
            held = [rank for rank, other in waiting.items() if other == call]
            evidence.append(
                f"{words.sentence(words.rank_list(held))} waited in turn for "
                f"{words.rank_list(ranks)} in {_name(call)}."
            )
    if silent := origins - _stacks(run, origins, stalls).keys():
        evidence.append(f"No stall came from {words.rank_list(silent)}: busy, frozen or gone.")
    advice = "Read the stack below: that is what the job is waiting for."
    if deadlock:
        advice = "These ranks wait for each other. Issue collectives in one order on every rank."
    elif silent == origins:
        advice = "Check that the process and its host are alive, and take its stack with py-spy."
    summary = f"{who(run, origins)} never arrived at {_name(missed)}"
    return _finding(run, origins, "not_arrived", summary, advice, evidence, stalls, missed)


def _not_completed(run: Run, waiting: dict[int, Waiting], stalls: dict[int, Stall]) -> Finding:
    call = next(iter(waiting.values()))
    members = {rank for rank, other in waiting.items() if other.group == call.group}
    summary = f"{who(run, members)} all arrived at {_name(call)}, and it never completed"
    advice = "No rank is late, so look at the network between them, and at the backend's own log."
    return _finding(run, members, "not_completed", summary, advice, [], stalls, call)


def _stuck_elsewhere(run: Run, stalls: dict[int, Stall]) -> Finding:
    """Nothing is known to be in flight. A device backend that gave no status may still be behind."""
    for group in {
        g for stall in stalls.values() for g, done in stall.completed.items() if done is None
    }:
        issued = {
            rank: stalls[rank].issued.get(group, 0) for rank in run.members[group] & stalls.keys()
        }
        if behind := {rank for rank, count in issued.items() if count < max(issued.values())}:
            sequence = min(issued.values()) + 1
            known = run.matched.get((group, sequence))
            call = Waiting(known[0][1].operation if known else "operation", group, sequence, None)
            summary = f"{who(run, behind)} never issued {_name(call)}"
            return _finding(
                run, behind, "not_arrived", summary, "Read the stack below.", [], stalls, call
            )
    if run.is_joining and (absent := set(run.missing_ranks)):
        summary = f"{who(run, absent)} never arrived at init_process_group"
        advice = "Check that they started and can reach the rendezvous address, and that their hosts' data is here."
        return _finding(run, absent, "not_arrived", summary, advice, [], stalls, None)
    summary = (
        f"{who(run, stalls)} stopped making progress, with no collective known to be in flight"
    )
    return _finding(
        run, set(stalls), "unknown", summary, "Read the stacks below.", [], stalls, None
    )


def _finding(
    run: Run,
    ranks: set[int],
    cause: str,
    summary: str,
    advice: str,
    evidence: list[str],
    stalls: dict[int, Stall],
    call: Waiting | None,
) -> Finding:
    own = {
        rank: stalls[rank].span.attributes for rank in sorted(ranks & stalls.keys())[:_MOST_STACKS]
    }
    reports = [*own.values(), *(stall.span.attributes for stall in stalls.values())]
    reports += [c.attributes for rank in run.ranks.values() if (c := standing_error(rank))]
    step = next((found[names.STEP_NUMBER] for found in reports if names.STEP_NUMBER in found), None)
    for rank, found in own.items():
        phase = f", in {found[names.STEP_PHASE]}" if names.STEP_PHASE in found else ""
        reason = (
            f", explained by {found[names.STALL_REASON]}" if names.STALL_REASON in found else ""
        )
        idle = words.seconds(stalls[rank].span.seconds)
        evidence.append(f"Rank {rank} had made no progress for {idle}{phase}{reason}.")
    return Finding(
        "hang",
        sorted(ranks),
        hosts(run, ranks),
        cause,
        summary + (f", in step {step}." if step is not None else "."),
        advice,
        evidence,
        step,
        {
            str(rank): stack
            for rank, stack in sorted(_stacks(run, ranks, stalls).items())[:_MOST_STACKS]
        },
        {"operation": call.operation, "group": call.group, "sequence": call.sequence}
        if call
        else {},
    )


def _stacks(run: Run, ranks: set[int], stalls: dict[int, Stall]) -> dict[int, str]:
    """Where each was when it stalled, or else when the user lost patience."""
    stacks = {n: end.stack for n in ranks & run.ranks.keys() if (end := run.ranks[n].interrupted)}
    stalled = {
        n: str(stalls[n].span.attributes.get(names.STACK, "")) for n in ranks & stalls.keys()
    }
    return stacks | stalled


def _name(call: Waiting) -> str:
    return f"{call.operation} (group {call.group}, sequence {call.sequence})"
