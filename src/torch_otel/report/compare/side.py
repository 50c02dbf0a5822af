"""One run of a comparison."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from itertools import dropwhile
from statistics import fmean
from typing import Any

from torch_otel.model import limits, names
from torch_otel.report import detectors
from torch_otel.report.collected.run import Row
from torch_otel.report.compare import pace
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.errors import InputError
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import throughput
from torch_otel.report.sources.attempts import Loaded


class Side:
    """Its figures are over the steps after warm-up, with their checkpoints and evaluation."""

    def __init__(self, loaded: Loaded, *, is_newest: bool = True) -> None:
        """Raises `InputError` for a run with no steps."""
        self.loaded, self.run, self.is_newest = loaded, loaded.run, is_newest
        self.analysis = Analysis(loaded.run)
        self.items = throughput.items_per_step(self.run, self.analysis.layout.replicas())
        """By unit, the job's items a step."""
        self.pace = self.pace_beside(())

    @cached_property
    def steady(self) -> dict[int, dict[int, Row]]:
        """By step and rank. Empty where most steps have no rows, as with collectives in a CUDA graph."""
        if any(
            sum(r.unmeasured.values()) > max(len(r.rows), limits.WARM_UP_STEPS)
            for r in self.run.ranks.values()
        ):
            return {}

        def warms_up(entry: tuple[int, dict[int, Row]]) -> bool:
            step, rows = entry
            compiles = any(r.seconds_in("compilation") for r in rows.values())
            return step < (thresholds.LONGEST_WARM_UP if compiles else limits.WARM_UP_STEPS)

        return dict(dropwhile(warms_up, self.analysis.by_step.items())) or self.analysis.by_step

    @cached_property
    def failures(self) -> list[Finding]:
        return detectors.why_it_stopped(self.analysis)

    @cached_property
    def is_older(self) -> bool:
        return any(row.pauses is None for rows in self.steady.values() for row in rows.values())

    @cached_property
    def periods(self) -> dict[int, float]:
        """By step, with the gap before it."""
        if self.steady:
            return {
                n: fmean(row.period for row in rows.values()) for n, rows in self.steady.items()
            }
        durations = max(self.analysis.durations.values(), key=len, default={})
        return {step: s for step, s in sorted(durations.items()) if step >= limits.WARM_UP_STEPS}

    def describe(self) -> dict[str, Any]:
        return {
            "run_id": self.run.run_id,
            "world_size": self.run.world_size,
            "steps": self.pace.steps,
            "failed": bool(self.failures),
            "step_time": self.pace.seconds,
            "throughput": {unit: count / self.pace.seconds for unit, count in self.items.items()},
        }

    def pace_beside(self, long_steps: Collection[int]) -> pace.Pace:
        """Given the other run's long steps, which can only narrow its error."""
        if sum(self.periods.values()) <= 0:
            raise InputError(f"run {self.run.run_id} has no steps to compare")
        paused = {
            n: max(row.interrupted for row in rows.values()) for n, rows in self.steady.items()
        }
        found = pace.of(self.periods, paused, long_steps)
        rank = max(self.run.ranks.values(), key=lambda rank: rank.step_count)
        if self.steady or rank.totals is None or names.RUN_WARM_UP not in rank.summary:
            return found
        # Traced steps favour the slow ones and leave out the gaps, but the totals have every step.
        seconds = rank.totals.seconds - float(rank.summary[names.RUN_WARM_UP])
        steps = rank.step_count - limits.WARM_UP_STEPS
        return found._replace(seconds=seconds / steps) if seconds > 0 and steps > 0 else found
