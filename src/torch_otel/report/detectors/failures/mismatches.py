"""Finds ranks that issued different things at one sequence number."""

from __future__ import annotations

from collections import Counter, defaultdict

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.run import Signature
from torch_otel.report.detectors.finding import Finding, step_of, who
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts


def find(analysis: Analysis) -> list[Finding]:
    """The first in each group: after it, everything there is out of step."""
    first: dict[str, int] = {}
    for (group, sequence), entries in analysis.run.matched.items():
        if any(entry[1] != entries[0][1] for entry in entries):
            first[group] = min(sequence, first.get(group, sequence))
    findings = [_describe(analysis, group, sequence) for group, sequence in sorted(first.items())]
    if len(findings) <= words.FEW:
        return findings
    by_cause = defaultdict(list)
    for finding in findings:
        by_cause[finding.cause].append(finding)
    return [_merge(analysis, first, others) for first, *others in by_cause.values()]


def _merge(analysis: Analysis, first: Finding, others: list[Finding]) -> Finding:
    if others:
        more = {rank for each in others for rank in each.ranks}
        first.summary += (
            f" The {first.cause} differs in {words.count(len(others), 'more group')} too, "
            f"on {words.rank_list(more)}."
        )
        first.ranks = sorted(more.union(first.ranks))
        first.hosts = hosts.of(analysis.run, first.ranks)
        first.details["groups"] = [each.details["group"] for each in (first, *others)]
    return first


def _describe(analysis: Analysis, group: str, sequence: int) -> Finding:
    run = analysis.run
    sides: dict[Signature, set[int]] = defaultdict(set)
    for rank, signature, _, _ in run.matched[group, sequence]:
        sides[signature].add(rank)
    earlier = Counter(
        entries[0][1] for (g, s), entries in run.matched.items() if g == group and s < sequence
    )
    # The majority is right. In a tie, it is the side that does what the group did before.
    support = {signature: (len(ranks), earlier[signature]) for signature, ranks in sides.items()}
    usual, runner_up = sorted(sides, key=support.__getitem__, reverse=True)[:2]
    undecided = support[usual] == support[runner_up]
    odd = sorted(set().union(*(r for s, r in sides.items() if undecided or s != usual)))
    cause = next(f for f in Signature._fields if getattr(usual, f) != getattr(runner_up, f))
    where = f"at sequence {sequence} of {analysis.layout.name(group)}"
    summary = (
        f"{who(run, odd)} disagree {where}: {_name(runner_up)} against {_name(usual)}."
        if undecided
        else f"{who(run, odd)} issued {_name(runner_up)} {where}, where "
        f"{words.rank_list(sides[usual])} issued {_name(usual)}."
    )
    stalls = {rank: stall.span for rank in odd[: words.FEW] if (stall := run.ranks[rank].stall)}
    return Finding(
        "mismatch",
        odd,
        hosts.of(run, odd),
        cause,
        summary,
        "Look for a collective under a condition, or a tensor shape, that differs between ranks.",
        [
            f"{words.sentence(words.rank_list(r))}: {_name(s)}."
            for s, r in list(sides.items())[: words.SEVERAL]
        ],
        step_of(analysis, next(iter(stalls.values()), None)),
        {str(rank): str(span.attributes.get(names.STACK, "")) for rank, span in stalls.items()},
        {"group": group, "sequence": sequence},
    )


def _name(signature: Signature) -> str:
    size = None if signature.size is None else f"{signature.size:,} B"
    details = " of ".join(str(part) for part in (size, signature.dtype) if part)
    return f"{signature.operation} ({details})" if details else signature.operation
