"""Runs traced steps again with changed durations, to put a price on each delay.

The method is that of "Understanding Stragglers in Large Model Training Using What-if Analysis"
(arXiv 2505.05713). docs/reference/layouts.md describes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cached_property, partial
from statistics import fmean, median
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.outline import Request
from torch_otel.report.facts.layout.grouping import Layout
from torch_otel.report.facts.replay.graph import Compute, Graph

MOST_ERROR = 0.1
"""A replay that is further than this from the real step has missed some dependency."""
_MODEL_PHASES = ("forward", "backward")
Scales = dict[Compute, float]
"""By rank and kind of compute, what to multiply its durations by."""


class Step(NamedTuple):
    """A traced step that every rank has."""

    number: int
    graph: Graph
    actual: float
    """The step and the gap before it, as the typical rank measured them."""
    replayed: float


class Replay:
    """Every figure is a mean over `steps`, of which there is at least one. Times are in seconds."""

    def __init__(self, steps: Sequence[Step], layout: Layout) -> None:
        self.steps, self.layout = steps, layout
        self.actual = fmean(step.actual for step in steps)
        self.replayed = fmean(step.replayed for step in steps)
        self.error = self.replayed / self.actual - 1 if self.actual > 0 else float("inf")
        self._runs: dict[frozenset[tuple[Compute, float]], float] = {frozenset(): self.replayed}

    @property
    def is_sound(self) -> bool:
        return abs(self.error) <= MOST_ERROR

    @cached_property
    def ideal(self) -> float:
        """With each kind of compute at its mean, and each kind of communication at its median."""
        return fmean(step.graph.run(self.ideal_seconds(step.graph)) for step in self.steps)

    @cached_property
    def totals(self) -> dict[int, dict[str, float]]:
        """By rank and kind, its compute in a step."""
        totals: dict[int, dict[str, float]] = defaultdict(partial(defaultdict, float))
        for step in self.steps:
            for _, part, seconds in computes(step.graph):
                totals[part.rank][part.kind] += seconds / len(self.steps)
        return totals

    @cached_property
    def critical_ranks(self) -> set[int]:
        """Making any other rank quicker gains nothing."""
        parts = (step.graph.parts[i] for step in self.steps for i in step.graph.critical_path)
        return {part.rank for part in parts if isinstance(part, Compute)}

    def gain_without(self, slow: Collection[int]) -> float:
        """The share of the step that would be won if these ranks were like their peers."""
        if self.critical_ranks.isdisjoint(slow):
            return 0.0
        return max(1 - self.with_scales(self.like_peers(slow)) / self.replayed, 0.0)

    def with_scales(self, scales: Scales) -> float:
        if (key := frozenset(scales.items())) not in self._runs:
            self._runs[key] = fmean(
                step.graph.run(_scaled(step.graph, scales)) for step in self.steps
            )
        return self._runs[key]

    def like_peers(self, slow: Collection[int]) -> Scales:
        """Makes these ranks as quick as the typical rank that does the same work, and isn't one of them."""
        typical = self.typical_totals(set(slow)) if slow else {}
        return {
            Compute(rank, kind): usual[kind] / seconds
            for rank in slow
            if (usual := typical.get(self.layout.work_of(rank)))
            for kind, seconds in self.totals[rank].items()
            if seconds > 0 and kind in usual
        }

    def typical_totals(self, apart: set[int]) -> dict[Hashable, dict[str, float]]:
        """By kind of work and of compute, the median over the ranks that aren't set `apart`."""
        found: dict[Hashable, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for rank in self.totals.keys() - apart:
            for kind, seconds in self.totals[rank].items():
                found[self.layout.work_of(rank)][kind].append(seconds)
        return {
            work: {k: median(each) for k, each in kinds.items()} for work, kinds in found.items()
        }

    def stage_work(self, scales: Scales) -> dict[int, float]:
        """By stage, the forward and backward time of its mean rank."""
        found = defaultdict(list)
        for rank, kinds in self.totals.items():
            if rank in self.layout.stages:
                own = (
                    s * scales.get(Compute(rank, k), 1.0) for k, s in kinds.items() if _in_model(k)
                )
                found[self.layout.stages[rank]].append(sum(own))
        return {stage: fmean(each) for stage, each in sorted(found.items())}

    def with_stage_work(self, wanted: dict[int, float], scales: Scales) -> Scales:
        """`scales`, and on top of them these stages' forward and backward time made as `wanted`."""
        work, changed = self.stage_work(scales), dict(scales)
        for rank, kinds in self.totals.items():
            if (stage := self.layout.stages.get(rank, -1)) in wanted and work[stage] > 0:
                for part in (Compute(rank, kind) for kind in kinds if _in_model(kind)):
                    changed[part] = scales.get(part, 1.0) * wanted[stage] / work[stage]
        return changed

    def evened(self, scales: Scales) -> float:
        """With `scales`, and in each step the same durations on all the ranks of a stage."""

        def run(graph: Graph) -> float:
            seconds, stages = _scaled(graph, scales), self.layout.stages
            return graph.run(_with_means(graph, seconds, lambda p: (stages.get(p.rank), p.kind)))

        return fmean(run(step.graph) for step in self.steps)

    def without_bubble(self) -> float:
        """If no stage ever waited for another."""

        def run(graph: Graph) -> float:
            seconds = graph.seconds.copy()
            for index, request in requests(graph):
                if request.operation in names.TRANSFERS:
                    seconds[index] = float("-inf")
            return graph.run(seconds)

        return fmean(run(step.graph) for step in self.steps)

    def ideal_seconds(self, graph: Graph) -> list[float]:
        seconds, roles = (
            _with_means(graph, graph.seconds, lambda part: part.kind),
            self.layout.roles,
        )
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        for index, (operation, group, _, _, size) in requests(graph):
            name = "transfer" if operation in names.TRANSFERS else operation
            kinds[name, roles[group].name if group in roles else group, size].append(index)
        for indices in kinds.values():
            typical = median([seconds[index] for index in indices])
            for index in indices:
                seconds[index] = typical
        return seconds


def computes(graph: Graph) -> Iterator[tuple[int, Compute, float]]:
    return ((i, p, graph.seconds[i]) for i, p in enumerate(graph.parts) if type(p) is Compute)


def requests(graph: Graph) -> Iterator[tuple[int, Request]]:
    return ((index, part) for index, part in enumerate(graph.parts) if type(part) is Request)


def _in_model(kind: str) -> bool:
    return kind.startswith(_MODEL_PHASES)


def _scaled(graph: Graph, scales: Scales) -> list[float]:
    seconds = graph.seconds.copy()
    for index, part, length in computes(graph) if scales else ():
        seconds[index] = length * scales.get(part, 1.0)
    return seconds


def _with_means(
    graph: Graph, seconds: list[float], kind_of: Callable[[Compute], Hashable]
) -> list[float]:
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for index, part, _ in computes(graph):
        kinds[kind_of(part)].append(index)
    changed = seconds.copy()
    for indices in kinds.values():
        mean = sum([seconds[index] for index in indices]) / len(indices)
        for index in indices:
            changed[index] = mean
    return changed
