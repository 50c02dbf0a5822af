"""The list of rules. docs/adding-a-rule.md says how to add one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.detectors.bottlenecks import (
    buffer_broadcast,
    checkpoints,
    communication,
    cores,
    debug_settings,
    evaluation,
    garbage_collection,
    host_bound,
    host_syncs,
    imbalance,
    memory_growth,
    other_work,
    pipeline_bubble,
    recompilation,
    redundant_sync,
    rollouts,
    slow_input,
    slowdown,
    stage_imbalance,
    startup,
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
from torch_otel.report.detectors.stragglers import blame
from torch_otel.report.facts import Analysis, profiles

Rule = Callable[[Analysis], list[Finding]]

WHY_IT_STOPPED: tuple[tuple[Rule, ...], ...] = (
    (exceptions.find, mismatches.find),
    (exit_codes.find,),
    (vanished.find,),
    (hangs.find,),
    (last_resort.find,),
)
"""Causes come before their consequences. Only the first line that finds anything is reported."""

WHY_IT_IS_SLOW: tuple[Rule, ...] = (blame.find,)
"""All of these are reported."""

BOTTLENECKS: tuple[Callable[[Analysis, list[int]], list[Bottleneck]], ...] = (
    debug_settings.find,
    startup.find,
    slow_input.find,
    worker_start.find,
    checkpoints.find,
    evaluation.find,
    rollouts.find,
    garbage_collection.find,
    recompilation.find,
    communication.find,
    buffer_broadcast.find,
    redundant_sync.find,
    stage_imbalance.find,
    pipeline_bubble.find,
    imbalance.find,
    host_syncs.find,
    host_bound.find,
    cores.find_oversubscription,
    cores.find_contention,
    slowdown.find,
    memory_growth.find,
    other_work.find,
)
"""What slows the whole job. Each is given the stragglers, so that it doesn't count their delay again."""

KINDS = ("straggler", "hang", "mismatch", "failure", "bottleneck", "correctness")
CAUSES = (
    *("input", "worker_start", "checkpoint", "evaluation", "gc", "compilation", "communication"),
    *("redundant_sync", "stage_imbalance", "pipeline_bubble", "imbalance", "host_bound"),
    *("oversubscription", "cpu_contention", "slowdown", "memory_growth", "rollout", "other"),
    *("startup", "host_sync", "debug_setting", "buffer_broadcast"),
)
"""Of bottlenecks."""

_SYMPTOMS = ("communication", "imbalance", "input", "other", "slowdown")
"""What waiting for a core looks like. Their advice would be wrong, so they aren't listed with it."""


def bottlenecks(analysis: Analysis, findings: list[Finding]) -> list[Bottleneck]:
    """The costliest comes first. One that gives no spells holds for all the steps."""
    slow = [rank for each in findings if each.kind == "straggler" for rank in each.ranks]
    found = [each for rule in BOTTLENECKS for each in rule(analysis, slow)]
    # A neighbour can at most double a loss, while spare threads spin and slow everything.
    reach = {"oversubscription": math.inf, "cpu_contention": 2}
    explained = max((reach[e.cause] * (e.share or 0) for e in found if e.cause in reach), default=0)
    table = analysis.every_step
    throughout = [[int(table.first[0]), int(table.last[-1])]] if len(table) else []
    return [
        replace(each, id=each.cause, spells=each.spells or throughout)
        for each in sorted(found, key=lambda each: -(each.share or 0))
        if each.cause not in _SYMPTOMS or (each.share or 0) > explained
    ]


def diagnose(analysis: Analysis) -> list[Finding]:
    """One explanation of why the job stopped, and then every reason why it was slow."""
    slow = [each for rule in WHY_IT_IS_SLOW for each in rule(analysis)]
    differences = (slow and profiles.summarize(analysis)) or {"differences": []}
    for finding in slow:
        finding.evidence += [
            f"In the profile, rank {each['rank']} spends {words.seconds(each['seconds_per_step'])} a step "
            f"more than its peers in {each['name']}{' of ' + each['module'] if each['module'] else ''}."
            for each in differences["differences"]
            if each["rank"] in finding.ranks
            and each["seconds_per_step"]
            >= thresholds.PART_OF_CHANGE * finding.details["seconds_per_step"]
        ][: words.FEW]
    return why_it_stopped(analysis) + slow


def why_it_stopped(analysis: Analysis) -> list[Finding]:
    if analysis.run.window.stop < analysis.steps:
        return []
    lines = ([each for rule in rules for each in rule(analysis)] for rules in WHY_IT_STOPPED)
    return [
        replace(each, id=f"{each.kind}-{step}" + f"-{place}" * bool(place), spells=[[step, step]])
        for place, each in enumerate(patterns.explain(analysis, next(filter(None, lines), [])))
        for step in [analysis.steps if each.step is None else each.step]
    ]
