"""Finds the ranks that a stuck job is waiting for."""

from __future__ import annotations

import numpy as np

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.run import Stall, Waiting
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.failures.hang_wording import describe, name_of, stacks_of
from torch_otel.report.detectors.finding import Finding, who
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops import blocked
from torch_otel.report.facts.stops.blocked import Waits
from torch_otel.report.facts.stops.endings import standing_error, timed_out

_HAND_OUT_WORK = ("broadcast", "scatter", "recv")
_FROZEN = "native code holds the GIL, or the process is stopped"
_FROZEN_ADVICE = (
    "No Python thread runs there, so we have no stack. Take one with py-spy dump --native."
)


def find(analysis: Analysis) -> list[Finding]:
    stalls, waiting, absent = state = blocked.of(analysis.run, _patience(analysis))
    if _is_idle(analysis, state):
        return []
    if not waiting:
        return [_stuck_elsewhere(analysis, stalls)] if stalls else []
    awaited = set().union(*absent.values())
    if not awaited:
        return [_not_completed(analysis, waiting, stalls)]
    # A rank that is itself waiting for an absent rank only passes the wait on.
    origins = {rank for rank in awaited if rank not in waiting}
    dead_ends = {call for rank, call in waiting.items() if rank in awaited and not absent[call]}
    if not origins and dead_ends:
        held = {rank: call for rank, call in waiting.items() if call in dead_ends}
        return [_not_completed(analysis, held, stalls)]
    origins = origins & stalls.keys() or origins & analysis.run.ranks.keys() or origins
    return [_not_arrived(analysis, origins or awaited, state, deadlock=not origins)]


def _is_idle(analysis: Analysis, state: Waits) -> bool:
    """Training is over, or the job is a server between requests. Either way, no step is held up."""
    idle = {rank for rank, stall in state.stalls.items() if stall.reason == names.IDLE}
    if state.waiting and analysis.steps:
        return False
    waiters, others = state.waiting.keys(), state.stalls.keys() - state.waiting.keys()
    if any(call.operation not in _HAND_OUT_WORK for call in state.waiting.values()):
        return False
    return any(ranks and ranks <= idle for ranks in (waiters, others))


def _patience(analysis: Analysis) -> float:
    """How long a call whose connection broke must have waited to have been stuck.

    The first timeout breaks the others' connections, and so does Ctrl-C.
    """
    run = analysis.run
    failed = filter(None, map(standing_error, run.ranks.values()))
    if timeouts := [call.seconds for call in failed if timed_out(call)]:
        return min(timeouts) * thresholds.TIMEOUT_SHARE
    if not any(rank.interrupted for rank in run.ranks.values()):
        return float("inf")
    step = float(np.median(analysis.every_step.pace)) if len(analysis.every_step) else 0.0
    return max(thresholds.INTERRUPTED_WAIT_S, thresholds.INTERRUPTED_WAIT_STEPS * step)


def _not_arrived(analysis: Analysis, origins: set[int], state: Waits, *, deadlock: bool) -> Finding:
    run, (stalls, waiting, absent) = analysis.run, state
    missed = max(absent, key=lambda call: len(absent[call] & origins))
    waiters = [rank for rank, call in waiting.items() if call == missed]
    evidence = [f"{words.sentence(words.rank_list(waiters))} arrived there and waited."]
    for call, ranks in list(absent.items())[: words.SEVERAL]:
        if call != missed and ranks:
            held = [rank for rank, other in waiting.items() if other == call]
            evidence.append(
                f"{words.sentence(words.rank_list(held))} waited in turn for "
                f"{words.rank_list(ranks)} in {name_of(analysis, call)}."
            )
    if silent := origins - stacks_of(run, origins, stalls).keys():
        evidence.append(f"No stall came from {words.rank_list(silent)}: busy, frozen or gone.")
    advice = None
    if deadlock:
        advice = "These ranks wait for each other. Issue collectives in one order on every rank."
    elif silent == origins:
        advice = "Check that the process and its host are alive, and take its stack with py-spy."
    summary = f"{who(run, origins)} never arrived at {name_of(analysis, missed := _owed(missed))}"
    if _are_unresponsive(origins, stalls):
        summary, advice = f"{summary} because {_FROZEN}", _FROZEN_ADVICE
    if _are_computing(origins, stalls):
        summary += " because the GPU is stuck in earlier work"
        return _stuck_device(analysis, origins, summary, evidence, stalls, missed)
    return describe(analysis, origins, "not_arrived", summary, advice, evidence, stalls, missed)


def _owed(call: Waiting) -> Waiting:
    """A rank that waits to receive is owed a send."""
    other_end = {"send": "recv", "recv": "send"}
    return call._replace(operation=other_end.get(call.operation, call.operation))


def _are_unresponsive(ranks: set[int], stalls: dict[int, Stall]) -> bool:
    return all(
        rank in stalls and names.STALL_UNRESPONSIVE in stalls[rank].span.attributes
        for rank in ranks
    )


def _are_computing(ranks: set[int], stalls: dict[int, Stall]) -> bool:
    return all(rank in stalls and stalls[rank].device == "computing" for rank in ranks)


def _stuck_device(
    analysis: Analysis,
    ranks: set[int],
    summary: str,
    evidence: list[str],
    stalls: dict[int, Stall],
    call: Waiting | None,
) -> Finding:
    advice = (
        "A kernel there never finished. Look for Xid errors in the host's dmesg, and rerun with "
        "CUDA_LAUNCH_BLOCKING=1 to find the kernel."
    )
    if analysis.run.source != "dumps":
        advice += " The stack below is only where the host got to."
    cause = "not_arrived" if call else "unknown"
    finding = describe(analysis, ranks, cause, summary, advice, evidence, stalls, call)
    finding.pattern = "stuck_device"
    return finding


def _not_completed(
    analysis: Analysis, waiting: dict[int, Waiting], stalls: dict[int, Stall]
) -> Finding:
    call = next(iter(waiting.values()))
    members = {rank for rank, other in waiting.items() if other.group == call.group}
    if call.device and any(n in stalls and stalls[n].device in ("graph", None) for n in members):
        in_graph = any(n in stalls and stalls[n].device == "graph" for n in members)
        where = "a CUDA graph's replay that holds" if in_graph else "work on the device that holds"
        summary = f"{who(analysis.run, members)} stopped in {where} {name_of(analysis, call)}"
        advice = (
            "We can't see whose stream got there, so a stuck GPU and a dead link are both possible."
        )
        return describe(analysis, members, "unknown", summary, advice, [], stalls, call)
    summary = f"{who(analysis.run, members)} all arrived at {name_of(analysis, call)}, and it never completed"
    advice = "No rank is late, so look at the network between them, and at the backend's own log."
    return describe(analysis, members, "not_completed", summary, advice, [], stalls, call)


def _stuck_elsewhere(analysis: Analysis, stalls: dict[int, Stall]) -> Finding:
    """Nothing is known to be in flight. A device backend that gave no status may still be behind."""
    run = analysis.run
    if run.world_size == 1 and _are_computing(set(stalls), stalls):
        summary = (
            f"{who(run, stalls)} has a stuck GPU, whose stream stopped in the middle of its work"
        )
        return _stuck_device(analysis, set(stalls), summary, [], stalls, None)
    if frozen := {rank for rank in stalls if _are_unresponsive({rank}, stalls)}:
        summary = f"{who(run, frozen)} stopped making progress because {_FROZEN}"
        return describe(analysis, frozen, "unknown", summary, _FROZEN_ADVICE, [], stalls, None)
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
            summary = f"{who(run, behind)} never issued {name_of(analysis, call)}"
            return describe(analysis, behind, "not_arrived", summary, None, [], stalls, call)
    if run.is_joining and (absent := set(run.missing_ranks)):
        summary = f"{who(run, absent)} never arrived at init_process_group"
        advice = "Check that they started and can reach the rendezvous address, and that their hosts' data is here."
        return describe(analysis, absent, "not_arrived", summary, advice, [], stalls, None)
    summary = (
        f"{who(run, stalls)} stopped making progress, with no collective known to be in flight"
    )
    return describe(analysis, set(stalls), "unknown", summary, None, [], stalls, None)
