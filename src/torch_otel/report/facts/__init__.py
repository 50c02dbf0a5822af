"""Facts about a run. Whether they amount to a fault is for the rules to say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from statistics import median

from torch_otel.model.outline import Outline
from torch_otel.report.collected.run import Row, Run
from torch_otel.report.collected.timelines import Bar
from torch_otel.report.collected.traced_steps import TracedStep
from torch_otel.report.facts.layout.grouping import Layout
from torch_otel.report.facts.replay import outlines, pipeline
from torch_otel.report.facts.replay.graph import Graph, Stretch
from torch_otel.report.facts.replay.what_if import Replay, Step
from torch_otel.report.facts.steps import alignment, waiting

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
        self._numberings = alignment.line_up({n: rank.rows for n, rank in run.ranks.items()})
        self._replays: dict[frozenset[int], Replay] = {}

    @cached_property
    def rows(self) -> dict[int, dict[int, Row]]:
        """By rank and step, the rows that can be compared between ranks."""
        return {n: self._numberings[n].comparable(rank.rows) for n, rank in self.run.ranks.items()}

    @cached_property
    def by_step(self) -> dict[int, dict[int, Row]]:
        """The same rows by step and rank, in the order of the steps."""
        found: dict[int, dict[int, Row]] = {}
        for rank, rows in self.rows.items():
            for step, row in rows.items():
                found.setdefault(step, {})[rank] = row
        return dict(sorted(found.items()))

    @cached_property
    def covered(self) -> float:
        """The seconds of the run that those rows cover."""
        return sum(median(row.period for row in rows.values()) for rows in self.by_step.values())

    @cached_property
    def waits(self) -> waiting.Waits:
        return self.waits_in(self.by_step)

    def waits_in(self, by_step: dict[int, dict[int, Row]]) -> waiting.Waits:
        return waiting.split(by_step, self.layout, list(self.outlines.values()))

    @cached_property
    def durations(self) -> dict[int, dict[int, float]]:
        """By rank and step, the seconds of each step that has a row or was traced."""
        return {
            number: {
                step: seconds
                for own, seconds in rank.durations.items()
                if (step := self._numberings[number].shared(own)) is not None
            }
            for number, rank in self.run.ranks.items()
        }

    @cached_property
    def steps(self) -> int:
        """How many steps the job is known to have taken."""
        return 1 + max((max(steps, default=-1) for steps in self.durations.values()), default=-1)

    @cached_property
    def timelines(self) -> dict[int, list[Bar]]:
        """The spans to draw, by step."""
        by_step: dict[int, list[Bar]] = {}
        for own, bars in self.run.timelines.items():
            for bar in bars:
                if (step := self._numberings[bar.rank].shared(own)) is not None:
                    by_step.setdefault(step, []).append(bar)
        return by_step

    @cached_property
    def layout(self) -> Layout:
        sample = dict(next(iter(self.outlines.values()), {}))
        for step in sorted(self._traced, reverse=True):  # for ranks that no whole step covers
            for rank in self._traced[step].keys() - sample.keys():
                if found := outlines.of(self._traced[step][rank], self.rows[rank].get(step)):
                    sample[rank] = found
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
        rows = max(self.rows.values(), key=len, default={})
        ordinary = {step: row.period - row.interrupted for step, row in rows.items()}
        if 0 in ordinary:
            ordinary[0] = min(ordinary[0], median(ordinary.values()))
        return sum(ordinary.values()) / (sum(row.period for row in rows.values()) or 1.0)

    @cached_property
    def _traced(self) -> dict[int, dict[int, TracedStep]]:
        by_step: dict[int, dict[int, TracedStep]] = {}
        for own, by_rank in self.run.traced_steps.items():
            for rank, traced in by_rank.items():
                if traced.end and (step := self._numberings[rank].shared(own)) is not None:
                    by_step.setdefault(step, {})[rank] = traced
        return by_step

    @cached_property
    def outlines(self) -> dict[int, dict[int, Outline]]:
        """By step and rank, for the ordinary steps that every rank traced and measured."""
        ranks, rows, found = self.run.ranks.keys(), self.rows, dict[int, dict[int, Outline]]()
        if len(ranks) < 2 or self.run.missing_ranks:
            return found
        periods = {
            step: median(rows[rank][step].period for rank in ranks)
            for step, traced in self._traced.items()
            if step and all(rank in traced and _is_ordinary(rows[rank].get(step)) for rank in ranks)
        }
        longest, calls = 2 * median(periods.values() or [0]), 0
        for step in sorted((step for step in periods if periods[step] <= longest), reverse=True):
            made = {rank: outlines.of(self._traced[step][rank], rows[rank][step]) for rank in ranks}
            whole = {rank: each for rank, each in made.items() if each}
            if len(whole) == len(ranks) and any(each.calls for each in whole.values()):
                found[step] = whole
                calls += sum(len(each.calls) for each in whole.values())
            if len(found) == _MOST_REPLAYED_STEPS or calls >= _MOST_REPLAYED_CALLS:
                break
        return found

    @cached_property
    def _graphs(self) -> dict[int, Step]:
        graphs = (self._graph(step, by_rank) for step, by_rank in self.outlines.items())
        return {step.number: step for step in graphs if step}

    def _graph(self, step: int, by_rank: dict[int, Outline]) -> Step | None:
        rows = {rank: self.rows[rank][step] for rank in by_rank}
        actual = median(row.period for row in rows.values())
        try:
            graph = Graph(by_rank, {rank: sum(row.own) for rank, row in rows.items()}, actual)
        except ValueError:  # its calls don't match up
            return None
        return Step(step, graph, actual, seconds) if (seconds := graph.run()) > 0 else None

    def critical_paths(self) -> Iterator[tuple[dict[int, TracedStep], list[Stretch]]]:
        """For each step that every rank traced and that replays soundly: its lanes, and its path."""
        for step, traced in sorted(self._traced.items()):
            rows = self.by_step.get(step, {})
            made = {rank: outlines.of(traced[rank], rows[rank]) for rank in traced if rank in rows}
            whole = {rank: each for rank, each in made.items() if each}
            replayed = self._graph(step, whole) if len(whole) == self.run.world_size else None
            if replayed and Replay([replayed], self.layout).is_sound:
                yield traced, replayed.graph.critical_stretches()

    def step_number(self, rank: int, own: int) -> int:
        """What to call a rank's step in a finding. One that no peer shares keeps its number."""
        shared = self._numberings[rank].shared(own)
        return own if shared is None else shared


def _is_ordinary(row: Row | None) -> bool:
    return row is not None and not row.interrupted
