"""The wording that the rules for findings of the kind `failure` share."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.otlp import Span
from torch_otel.report.detectors.finding import Finding, step_of, who
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.stops.endings import standing_error

ABORTED = -6
"""The exit code for SIGABRT."""
ABORTED_ON_NCCL = (
    "Read its standard error. If NCCL's watchdog aborted it after a timeout, it was only waiting, "
    "and the fault is a peer's."
)
SIGNAL_ADVICE = {
    "SIGKILL": "Most often that is the kernel's out-of-memory killer: check dmesg on its host.",
    "SIGABRT": "Read its standard error. Gloo aborts like this when ranks' tensor sizes differ.",
}


def first_to_raise(analysis: Analysis, exits: dict[int, Span]) -> Finding:
    """Of these ranks' exits, describes the exception that came first."""
    run = analysis.run

    def step(number: int) -> int | None:
        return step_of(analysis, run.ranks[number].failed_step)

    # By step first, since clocks may differ. Ranks that raised the same thing there share the fault.
    first = min(exits, key=lambda number: (step(number) or 0, exits[number].start))
    span = exits[first]
    ranks = sorted(
        n for n in exits if error_type(exits[n]) == error_type(span) and step(n) == step(first)
    )
    where = "" if step(first) is None else f" in step {step(first)}"
    message = (span.error or "").strip()
    summary = (
        f"{who(run, ranks)} failed first{where}: {error_type(span)}: {words.first_line(message)}"
    )
    if "\nOriginal Traceback" in message:
        summary += f" {words.first_line(message.splitlines()[-1])}"
    failure = finding(
        analysis, ranks, "exception", summary, "Start from its traceback, which the report has."
    )
    failure.step, failure.details = step(first), {"error_type": error_type(span)}
    if span.stack:  # a loader's worker has its own traceback in the message
        failure.stacks[str(first)] = f"{span.stack}{error_type(span)}: {message}"
    for name, label in ((names.PIPELINE_CLASS, "Pipeline"), (names.PLAN_FINGERPRINT, "Plan")):
        if name in span.attributes:
            failure.evidence.append(f"{label}: {span.attributes[name]}.")
    return failure


def finding(analysis: Analysis, ranks: list[int], cause: str, summary: str, advice: str) -> Finding:
    """A failure, with what followed from it and how far the ranks had got."""
    run = analysis.run
    failure = Finding("failure", ranks, hosts.of(run, ranks), cause, summary, advice)
    if after := [n for n, rank in run.ranks.items() if n not in ranks and standing_error(rank)]:
        failure.evidence.append(
            f"Collectives then failed on {words.rank_list(after)}, as a result."
        )
    if stopped := [n for n, rank in run.ranks.items() if n not in ranks and rank.stop]:
        failure.evidence.append(f"The launcher then stopped {words.rank_list(stopped)}.")
    traced = {n: run.ranks[n].last_traced for n in ranks if n in run.ranks}
    if steps := [step for span in traced.values() if (step := step_of(analysis, span)) is not None]:
        failure.evidence.append(f"Its last traced step to complete was {min(steps)}.")
    return failure


def error_type(span: Span) -> str:
    return str(span.attributes.get(names.ERROR_TYPE, "error"))
