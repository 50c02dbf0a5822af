"""Facts about a run. Whether they amount to a fault is for the rules to say."""

from __future__ import annotations

from functools import cached_property

from torch_otel.report.analysis import alignment
from torch_otel.report.load.run import Row, Run
from torch_otel.report.load.timelines import Bar


class Analysis:
    """A run whose ranks' steps are lined up. It is all that a rule is given.

    Every step number here means the same step on all ranks, while those in `run` are each rank's
    own. Facts are worked out on first use and kept, so nothing may change them or the run.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._numberings = alignment.line_up({n: rank.rows for n, rank in run.ranks.items()})

    @cached_property
    def rows(self) -> dict[int, dict[int, Row]]:
        """By rank and step, the rows that can be compared between ranks."""
        return {n: self._numberings[n].comparable(rank.rows) for n, rank in self.run.ranks.items()}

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

    def step_number(self, rank: int, own: int) -> int:
        """What to call a rank's step in a finding. One that no peer shares keeps its number."""
        shared = self._numberings[rank].shared(own)
        return own if shared is None else shared
