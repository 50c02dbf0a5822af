"""Finds the rank that failed first or vanished, and not the peers that it took with it."""

from __future__ import annotations

import signal

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.finding import Finding, hosts, who
from torch_otel.report.hangs import standing_error, standing_stall, timed_out
from torch_otel.report.otlp import Span
from torch_otel.report.run import Rank, Run

_CONSEQUENCES = ("KeyboardInterrupt", "DistNetworkError", "DistStoreError", "DistBackendError")
_SIGNAL_ADVICE = {
    "SIGKILL": "Most often that is the kernel's out-of-memory killer: check dmesg on its host.",
    "SIGABRT": "Read its standard error. Gloo aborts like this when ranks' tensor sizes differ.",
}


def find(run: Run) -> list[Finding]:
    """What a rank or its launcher said of its end."""
    raised = {n: r.exit for n, r in run.ranks.items() if r.exit and _raised_its_own(r, r.exit)}
    if raised:
        return [_raised(run, raised)]
    ended = {
        number: rank.exit_code
        for number, rank in run.ranks.items()
        if rank.exit_code
        and not (
            standing_error(rank)
            or standing_stall(rank)
            or (rank.exit and rank.exit.error is not None)
        )
    }
    if not ended:
        return []
    code = min(ended.values())  # a signal before an exit status
    ranks = sorted(number for number in ended if ended[number] == code)
    if code > 0:
        summary = f"{who(run, ranks)} exited with status {code}."
        return [_finding(run, ranks, "exited", summary, "Read the end of its output.")]
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    advice = _SIGNAL_ADVICE.get(name, "Read its standard error, and its host's system log.")
    return [_finding(run, ranks, "killed", f"{who(run, ranks)} was killed by {name}.", advice)]


def vanished(run: Run) -> list[Finding]:
    """Connections broke, and some rank reported no error, no stall and no exit."""
    silent = {
        number
        for number in _suspects(run)
        if number not in run.ranks
        or not (run.ranks[number].exit or standing_stall(run.ranks[number]))
    }
    errors = filter(None, map(standing_error, run.ranks.values()))
    if not silent or any(map(timed_out, errors)):
        return []
    summary = f"{who(run, silent)} vanished without a word, and peers lost their connections."
    return [_finding(run, sorted(silent), "vanished", summary, _SIGNAL_ADVICE["SIGKILL"])]


def last_resort(run: Run) -> list[Finding]:
    """With nothing better to go by: a rank that left early, or the first to raise anything."""
    if any(rank.interrupted for rank in run.ranks.values()):
        return []
    crashed = {n: r.exit for n, r in run.ranks.items() if r.exit and r.exit.error is not None}
    if early := _suspects(run) - crashed.keys():
        summary = f"{who(run, early)} exited while its peers still needed it."
        advice = "Check that every rank has as many batches, or use DDP's join()."
        return [_finding(run, sorted(early), "exited", summary, advice)]
    return [_raised(run, crashed)] if crashed else []


def _suspects(run: Run) -> set[int]:
    """The other ends of broken connections that saw none break themselves."""
    peers: set[int] = set()
    for rank in run.ranks.values():
        if (call := standing_error(rank)) and not timed_out(call):
            peer = call.attributes.get(names.PEER)
            peers |= run.members[str(call.attributes.get(names.GROUP))] if peer is None else {peer}
    return {n for n in peers if n not in run.ranks or not standing_error(run.ranks[n])}


def _raised_its_own(rank: Rank, exit_span: Span) -> bool:
    if exit_span.error is None or _type(exit_span).endswith(_CONSEQUENCES):
        return False
    call = standing_error(rank)
    rejected = call is not None and not call.attributes.get(names.SEQUENCE) and call.name != "recv"
    return call is None or rejected  # a call that the backend refused is the rank's own doing


def _raised(run: Run, exits: dict[int, Span]) -> Finding:
    def step(number: int) -> int | None:
        failed = run.ranks[number].failed_step
        return failed.attributes[names.STEP_NUMBER] if failed else None

    # By step first, since clocks may differ. Ranks that raised the same thing there share the fault.
    first = min(exits, key=lambda number: (step(number) or 0, exits[number].start))
    span = exits[first]
    ranks = sorted(n for n in exits if _type(exits[n]) == _type(span) and step(n) == step(first))
    where = "" if step(first) is None else f" in step {step(first)}"
    message = (span.error or "").strip()
    summary = f"{who(run, ranks)} failed first{where}: {_type(span)}: {words.first_line(message)}"
    if "\nOriginal Traceback" in message:
        summary += f" {words.first_line(message.splitlines()[-1])}"
    finding = _finding(run, ranks, "exception", summary, "Read the traceback below.")
    finding.step, finding.details = step(first), {"error_type": _type(span)}
    if span.stack:  # a loader's worker has its own traceback in the message
        finding.stacks[str(first)] = f"{span.stack}{_type(span)}: {message}"
    for name, label in ((names.PIPELINE_CLASS, "Pipeline"), (names.PLAN_FINGERPRINT, "Plan")):
        if name in span.attributes:
            finding.evidence.append(f"{label}: {span.attributes[name]}.")
    return finding


def _finding(run: Run, ranks: list[int], cause: str, summary: str, advice: str) -> Finding:
    finding = Finding("failure", ranks, hosts(run, ranks), cause, summary, advice)
    if after := [n for n, rank in run.ranks.items() if n not in ranks and standing_error(rank)]:
        finding.evidence.append(
            f"Collectives then failed on {words.rank_list(after)}, as a result."
        )
    if steps := [max(run.ranks[n].traced) for n in ranks if n in run.ranks and run.ranks[n].traced]:
        finding.evidence.append(f"Its last traced step to complete was {min(steps)}.")
    return finding


def _type(span: Span) -> str:
    return str(span.attributes.get(names.ERROR_TYPE, "error"))
