"""The list of rules. docs/adding-a-rule.md says how to add one."""

from __future__ import annotations

from collections.abc import Callable

from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.detectors.bottlenecks import (
    checkpoints,
    communication,
    evaluation,
    garbage_collection,
    host_bound,
    imbalance,
    memory_growth,
    other_work,
    oversubscription,
    pipeline_bubble,
    recompilation,
    redundant_sync,
    slow_input,
    slowdown,
    stage_imbalance,
    worker_start,
)
from torch_otel.report.detectors.failures import (
    exceptions,
    exit_codes,
    hangs,
    last_resort,
    mismatches,
    patterns,
    vanished,
)
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.detectors.stragglers import finding_them
from torch_otel.report.facts import Analysis

Rule = Callable[[Analysis], list[Finding]]

WHY_IT_STOPPED: tuple[tuple[Rule, ...], ...] = (
    (exceptions.find, mismatches.find),
    (exit_codes.find,),
    (vanished.find,),
    (hangs.find,),
    (last_resort.find,),
)
"""Causes come before their consequences. Only the first line that finds anything is reported."""

WHY_IT_IS_SLOW: tuple[Rule, ...] = (finding_them.find,)
"""All of these are reported."""

BOTTLENECKS: tuple[Callable[[Analysis, list[int]], list[Bottleneck]], ...] = (
    slow_input.find,
    worker_start.find,
    checkpoints.find,
    evaluation.find,
    garbage_collection.find,
    recompilation.find,
    communication.find,
    redundant_sync.find,
    stage_imbalance.find,
    pipeline_bubble.find,
    imbalance.find,
    host_bound.find,
    oversubscription.find,
    slowdown.find,
    memory_growth.find,
    other_work.find,
)
"""What slows the whole job. Each is given the stragglers, so that it doesn't count their delay again."""

_SYMPTOMS = {"oversubscription": ("communication", "imbalance", "input", "other", "slowdown")}
"""By cause, the others that it looks like. Their advice would be wrong, so they aren't listed with it."""


def bottlenecks(analysis: Analysis, findings: list[Finding]) -> list[Bottleneck]:
    """The costliest comes first."""
    slow = [rank for each in findings if each.kind == "straggler" for rank in each.ranks]
    found = [each for rule in BOTTLENECKS for each in rule(analysis, slow)]
    symptoms = {cause for each in found for cause in _SYMPTOMS.get(each.cause, ())}
    return sorted(
        (each for each in found if each.cause not in symptoms), key=lambda each: -each.share
    )


def diagnose(analysis: Analysis) -> list[Finding]:
    """One explanation of why the job stopped, and then every reason why it was slow."""
    return why_it_stopped(analysis) + [each for rule in WHY_IT_IS_SLOW for each in rule(analysis)]


def why_it_stopped(analysis: Analysis) -> list[Finding]:
    lines = ([each for rule in rules for each in rule(analysis)] for rules in WHY_IT_STOPPED)
    return patterns.explain(analysis, next(filter(None, lines), []))
