"""Facts about a run. Whether they amount to a fault is for the rules to say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median

import numpy as np

from torch_otel.model import names
from torch_otel.model.outline import Outline
from torch_otel.report import arrays
from torch_otel.report.collected.run import Run
from torch_otel.report.collected.timelines import Bar
from torch_otel.report.collected.traced_steps import TracedStep
from torch_otel.report.facts.layout.grouping import Layout
from torch_otel.report.facts.replay import outlines, pipeline
from torch_otel.report.facts.replay.graph import Graph, Stretch
from torch_otel.report.facts.replay.what_if import Replay, Step
from torch_otel.report.facts.steps import alignment, waiting
from torch_otel.report.facts.steps.table import Table

_MOST_REPLAYED_STEPS = 20
_MOST_REPLAYED_CALLS = 100_000
"""No further step is replayed once this many calls have been. The first always is."""


class Analysis:
    """A run whose ranks' steps are lined up. It is all that a rule is given.

    Every step number here means the same step on all ranks, while those in `run` are each rank's
    own. Facts are worked out on first use and kept, so nothing may change them or the run.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.numberings = alignment.line_up({n: rank.steps for n, rank in run.ranks.items()})
        self._replays: dict[frozenset[int], Replay] = {}

    @cached_property
    def every_step(self) -> Table:
        """With the steps that were not measured in parts."""
        ranks = self.run.ranks
        return Table.of(sorted(ranks), lambda n: self.numberings[n].renumbered(ranks[n].steps))

    @cached_property
    def table(self) -> Table:
        """The steps that can be compared between ranks."""
        table = self.every_step.only(self.run.ranks)
        profiled = (e for rank in self.run.ranks.values() for e in rank.entries("profile"))
        for first, last in {(e["first"], e["last"]) for e in profiled if e["kind"] == "disturbed"}:
            table = table.where((table.first < first) | (table.last > last))
        return table

    @cached_property
    def waits(self) -> waiting.Waits:
        return self.waits_in(self.table)

    def waits_in(self, table: Table) -> waiting.Waits:
        return waiting.split(table, self.layout, list(self.outlines.values()))

    @cached_property
    def step_counts(self) -> dict[int, int]:
        """By rank, how many of the job's steps it is known to have taken."""
        return {
            number: count and int(self.numberings[number].nearest(np.array([count - 1]))[0]) + 1
            for number, rank in self.run.ranks.items()
            for count in [rank.step_count]
        }

    @property
    def steps(self) -> int:
        return max(self.step_counts.values(), default=0)

    @cached_property
    def segments(self) -> list[range]:
        """The stretches of steps that each train one model, with no idle time in them."""
        number = max(self.step_counts, key=self.step_counts.__getitem__, default=None)
        own = () if number is None else self.run.ranks[number].summary.get(names.RUN_SEGMENTS, ())
        firsts = {self.step_number(number or 0, step) for step in own}
        bounds = sorted({0, self.steps, *(step for step in firsts if step < self.steps)})
        return [range(*pair) for pair in pairwise(bounds)]

    @cached_property
    def timelines(self) -> dict[int, list[Bar]]:
        """The spans to draw, by step."""
        by_step: dict[int, list[Bar]] = {}
        for own, bars in self.run.timelines.items():
            for bar in bars:
                if (step := self.numberings[bar.rank].shared(own)) is not None:
                    by_step.setdefault(step, []).append(bar)
        return by_step

    @cached_property
    def layout(self) -> Layout:
        sample = dict(next(iter(self.outlines.values()), {}))
        for step in sorted(self._traced, reverse=True):  # for ranks that no whole step covers
            sample |= self._outlines_of(step, self._traced[step].keys() - sample.keys())
        return Layout(self.run, sample)

    @cached_property
    def pipeline(self) -> pipeline.Pipeline | None:
        return pipeline.of(self.run, self.layout, list(self.outlines.values()))

    @cached_property
    def replay(self) -> Replay | None:
        """None if no step after the first was traced in full by all of several ranks."""
        return self.replay_of(self.outlines)

    @property
    def sound_replay(self) -> Replay | None:
        """The replay, if it is close enough to the real step to put prices on anything."""
        return self.replay if self.replay and self.replay.is_sound else None

    def replay_of(self, steps: Iterable[int]) -> Replay | None:
        """Of those among these steps that can be replayed."""
        chosen = frozenset(self._graphs.keys() & steps)
        if chosen and chosen not in self._replays:
            self._replays[chosen] = Replay([self._graphs[n] for n in sorted(chosen)], self.layout)
        return self._replays.get(chosen)

    @cached_property
    def steady_share(self) -> float:
        """How much of the run's wall time is ordinary steps: not warm-up, nor any interruption."""
        table = self.table
        ordinary = arrays.median(table["period"] + table["paused"] - table["interrupted"])
        if len(table) and table.last[0] == 0:
            ordinary[0] = min(ordinary[0], np.median(ordinary))
        return float(table.weights @ ordinary) / (table.seconds or 1.0)

    @cached_property
    def _traced(self) -> dict[int, dict[int, TracedStep]]:
        by_step: dict[int, dict[int, TracedStep]] = {}
        for own, by_rank in self.run.traced_steps.items():
            for rank, traced in by_rank.items():
                if traced.end and (step := self.numberings[rank].shared(own)) is not None:
                    by_step.setdefault(step, {})[rank] = traced
        return by_step

    @cached_property
    def outlined_period(self) -> float:
        """The mean of the steps in `outlines`, with their gaps."""
        return fmean(fmean(self.table.at(n, "period").values()) for n in self.outlines)

    @cached_property
    def exposed_by_kind(self) -> dict[tuple[str, str, str], float]:
        """By operation, group and origin: a member's exposed transfer in a step, the longest first."""
        totals: dict[tuple[str, str, str], float] = defaultdict(float)
        for step in self.outlines.values():
            for _, call, _, transfer in waiting.in_traced_step(step):
                turns = len(self.outlines) * max(len(self.run.members[call.group]), 1)
                if transfer:
                    totals[call.operation, call.group, call.origin] += transfer / turns
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @cached_property
    def outlines(self) -> dict[int, dict[int, Outline]]:
        """By step and rank, for the ordinary steps that every rank traced and measured."""
        ranks, table, found = self.run.ranks.keys(), self.table, dict[int, dict[int, Outline]]()
        if len(ranks) < 2 or self.run.missing_ranks:
            return found
        periods = {
            step: median(table.at(step, "period").values())
            for step, traced in self._traced.items()
            if step
            and ranks <= traced.keys()
            and table.at(step, "interrupted") == dict.fromkeys(ranks, 0)
        }
        longest, calls = 2 * median(periods.values() or [0]), 0
        for step in sorted((step for step in periods if periods[step] <= longest), reverse=True):
            whole = self._outlines_of(step, ranks)
            if len(whole) == len(ranks) and any(each.calls for each in whole.values()):
                found[step] = whole
                calls += sum(len(each.calls) for each in whole.values())
            if len(found) == _MOST_REPLAYED_STEPS or calls >= _MOST_REPLAYED_CALLS:
                break
        return found

    def _outlines_of(self, step: int, ranks: Collection[int]) -> dict[int, Outline]:
        phases = [self.table.at(step, phase) for phase in names.PHASES if ranks]
        made = (
            (rank, outlines.of(self._traced[step][rank], sum(each.get(rank, 0) for each in phases)))
            for rank in ranks
        )
        return {rank: each for rank, each in made if each}

    @cached_property
    def _graphs(self) -> dict[int, Step]:
        graphs = (self._graph(step, by_rank) for step, by_rank in self.outlines.items())
        return {step.number: step for step in graphs if step}

    def _graph(self, step: int, by_rank: dict[int, Outline]) -> Step | None:
        actual = median(self.table.at(step, "period").values())
        try:
            graph = Graph(by_rank, self.table.at(step, "own"), actual)
        except ValueError:  # its calls don't match up
            return None
        return Step(step, graph, actual, seconds) if (seconds := graph.run()) > 0 else None

    def critical_paths(self) -> Iterator[tuple[dict[int, TracedStep], list[Stretch]]]:
        """For each step that every rank traced and that replays soundly: its lanes, and its path."""
        for step, traced in sorted(self._traced.items()):
            whole = self._outlines_of(step, traced.keys() & self.table.at(step, "own"))
            replayed = self._graph(step, whole) if len(whole) == self.run.world_size else None
            if replayed and Replay([replayed], self.layout).is_sound:
                yield traced, replayed.graph.critical_stretches()

    def step_number(self, rank: int, own: int) -> int:
        """What to call a rank's step in a finding. One that no peer shares keeps its number."""
        shared = self.numberings[rank].shared(own)
        return own if shared is None else shared
