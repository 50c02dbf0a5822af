"""Known ways for a job to stop. Each rule looks at a finding, and says what happened or nothing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from torch_otel.report import words
from torch_otel.report.detectors.failures.patterns import (
    busy_past_timeout,
    diverged_model,
    group_creation,
    hidden_error,
    left_early,
    loader_worker,
    one_sided_call,
    out_of_memory,
    send_cycle,
    skipped_step,
    uneven_data,
    uneven_microbatches,
    world_size,
)
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.stops import positions, stacks
from torch_otel.report.facts.stops.positions import Scene

RULES = (
    hidden_error.explain,
    out_of_memory.explain,
    loader_worker.explain,
    world_size.explain,
    group_creation.explain,
    busy_past_timeout.explain,
    uneven_data.explain,
    uneven_microbatches.explain,
    skipped_step.explain,
    diverged_model.explain,
    send_cycle.explain,
    left_early.explain,
    one_sided_call.explain,
)
"""The first that fits counts. A rank that skips a batch also ends early, so causes come first."""


def explain(analysis: Analysis, findings: list[Finding]) -> list[Finding]:
    """Once a pattern explains the first finding, the mismatches that follow from it add nothing."""
    if not findings:
        return []
    standing, first = positions.of(analysis.run), findings[0]
    fitting = (found for rule in RULES if (found := rule(analysis, first, standing)))
    if first.pattern is None and (found := next(fitting, None)):
        ranks = sorted(found.ranks)
        # What was said of the ranks that only seemed to be at fault would mislead.
        before = (
            [first.summary, *first.evidence]
            if ranks == first.ranks and not found.contradicts
            else []
        )
        explained = replace(
            first,
            pattern=found.pattern,
            ranks=ranks,
            hosts=hosts.of(analysis.run, ranks),
            summary=found.summary,
            advice=found.advice,
            evidence=[*found.evidence, *(before or first.evidence * (first.kind == "mismatch"))],
            stacks={str(n): text for n, text in (found.stacks or {}).items()}
            or (first.stacks if before else {}),
            where={str(rank): place for rank, place in (found.places or {}).items()},
        )
        findings = [explained, *(each for each in findings[1:] if each.kind != "mismatch")]
    return [_with_lines(finding, standing) for finding in findings]


def _with_lines(finding: Finding, standing: Scene) -> Finding:
    """The line and stack of the ranks at fault, and of one rank of each set that waits elsewhere."""
    at_fault = [rank for rank in finding.ranks if rank in standing]
    waiting = [rank for rank, each in standing.items() if each.call and rank not in finding.ranks]
    elsewhere = {standing[rank].place: rank for rank in reversed(waiting)}
    shown = at_fault + sorted(elsewhere.values())[: words.FEW]
    where = finding.where or {str(rank): place for rank in shown if (place := standing[rank].place)}
    texts = {rank: stacks.without_our_frames(text) for rank, text in finding.stacks.items() if text}
    if finding.cause != "exception" and finding.pattern != "hidden_error":
        for rank in at_fault[: words.FEW]:
            texts |= {str(rank): standing[rank].stack} if standing[rank].stack else {}
    alike = defaultdict(list)
    for rank in at_fault:
        alike[standing[rank].stack].append(rank)
    same = {rank: alike[standing[int(rank)].stack] for rank in texts if int(rank) in at_fault}
    return replace(finding, where=where or None, stacks=texts, same_stack=same)
