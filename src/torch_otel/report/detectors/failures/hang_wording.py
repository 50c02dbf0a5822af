"""Puts a hang that `hangs` has found into words."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.run import Run, Stall, Waiting
from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.finding import Finding, step_of
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.stops.endings import standing_error

_DEVICE = {
    "computing": "was still running earlier work",
    "idle": "was idle",
    "waiting": "was waiting for communication",
    "graph": "was replaying a CUDA graph",
}
_READ_THE_STACK = "Read the stack below: that is what the job is waiting for."
# A dump has at most the stack of a call, and not that of what the rank did in its place.
_READ_THE_LOG = "Read that rank's log, or run the job under torch-otel to get its stack."


def describe(
    analysis: Analysis,
    ranks: set[int],
    cause: str,
    summary: str,
    advice: str | None,
    evidence: list[str],
    stalls: dict[int, Stall],
    call: Waiting | None,
) -> Finding:
    """A hang at `call`, with the step that it is in and where `ranks` were.

    With no `advice`, the stack is all that there is to go on.
    """
    run = analysis.run
    own = {
        rank: stalls[rank].span.attributes for rank in sorted(ranks & stalls.keys())[: words.FEW]
    }
    spans = [stalls[rank].span for rank in (*own, *stalls)]
    spans += filter(None, map(standing_error, run.ranks.values()))
    step = step_of(analysis, next((s for s in spans if names.STEP_NUMBER in s.attributes), None))
    for rank, found in own.items() if run.source != "dumps" else ():
        phase = f", in {found[names.STEP_PHASE]}" if names.STEP_PHASE in found else ""
        reason = (
            f", explained by {found[names.STALL_REASON]}" if names.STALL_REASON in found else ""
        )
        idle = words.seconds(stalls[rank].span.seconds)
        evidence.append(f"Rank {rank} had made no progress for {idle}{phase}{reason}.")
        if doing := _DEVICE.get(str(stalls[rank].device)):
            evidence[-1] += f" Its GPU {doing}."
    if aborted := [n for n in _aborted_by_nccl(run, stalls) if n not in ranks]:
        evidence.append(f"NCCL's watchdog then aborted {words.rank_list(aborted)}, for waiting.")
    return Finding(
        "hang",
        sorted(ranks),
        hosts.of(run, ranks),
        cause,
        summary + (f", in step {step}." if step is not None else "."),
        advice or (_READ_THE_LOG if run.source == "dumps" else _READ_THE_STACK),
        evidence,
        step,
        {
            str(rank): stack
            for rank, stack in sorted(stacks_of(run, ranks, stalls).items())[: words.FEW]
            if stack or run.source != "dumps"
        },
        {"operation": call.operation, "group": call.group, "sequence": call.sequence}
        if call
        else {},
    )


def stacks_of(run: Run, ranks: set[int], stalls: dict[int, Stall]) -> dict[int, str]:
    """Where each was when it stalled, or else when the user lost patience."""
    stacks = {n: end.stack for n in ranks & run.ranks.keys() if (end := run.ranks[n].interrupted)}
    return stacks | {
        n: str(stalls[n].span.attributes.get(names.STACK, "")) for n in ranks & stalls.keys()
    }


def _aborted_by_nccl(run: Run, stalls: dict[int, Stall]) -> list[int]:
    held = (n for n, stall in stalls.items() if any(call.device for call in stall.in_flight))
    return [n for n in held if run.ranks[n].exit_code == failure_wording.ABORTED]


def name_of(analysis: Analysis, call: Waiting) -> str:
    return f"{call.operation} (sequence {call.sequence} of {analysis.layout.name(call.group)})"
