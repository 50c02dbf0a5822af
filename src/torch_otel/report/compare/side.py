"""One run of a comparison."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from torch_otel.model import limits, names
from torch_otel.report import arrays, detectors
from torch_otel.report.compare import pace
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.errors import InputError
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import throughput
from torch_otel.report.facts.steps.table import Table
from torch_otel.report.sources.attempts import Loaded


class Side:
    """Its figures are over the steps after warm-up, with their checkpoints and evaluation."""

    def __init__(self, loaded: Loaded, *, is_newest: bool = True) -> None:
        """Raises `InputError` for a run with no steps."""
        self.loaded, self.run, self.is_newest = loaded, loaded.run, is_newest
        self.analysis = Analysis(loaded.run)
        self.items = throughput.items_per_step(self.analysis)
        """By unit, the job's items a step."""
        self.pace = self.pace_beside(())

    @cached_property
    def after_warm_up(self) -> Table:
        table = self.analysis.every_step
        compiles = arrays.most(table["compilation"]) > 0
        is_over = table.first >= np.where(
            compiles, thresholds.LONGEST_WARM_UP, limits.WARM_UP_STEPS
        )
        return table.where(slice(is_over.argmax(), None)) if len(table) else table

    @cached_property
    def steady(self) -> Table | None:
        """None where most steps were not measured in parts, as with collectives in a CUDA graph."""
        table = self.after_warm_up.only(self.run.ranks)
        unmeasured = max(sum(rank.unmeasured.values()) for rank in self.run.ranks.values())
        return table if table and unmeasured <= max(table.steps, limits.WARM_UP_STEPS) else None

    @cached_property
    def failures(self) -> list[Finding]:
        return detectors.why_it_stopped(self.analysis)

    @cached_property
    def periods(self) -> dict[int, float]:
        """By step, with the gap before it."""
        table = self.steady or self.after_warm_up
        return table.evened(np.nanmean(table["period"], 1))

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
        table = self.steady or self.after_warm_up
        held_up = np.nan_to_num(arrays.most(table["interrupted"] - table["paused"]))
        found = pace.of(self.periods, table.evened(held_up), long_steps)._replace(steps=table.steps)
        rank = max(self.run.ranks.values(), key=lambda rank: rank.step_count)
        if (
            not rank.steps_without_rows
            or self.steady
            or not (rank.totals and names.RUN_WARM_UP in rank.summary)
        ):
            return found
        # Only traced steps have rows. They favour the slow ones, but the totals have every step.
        seconds = rank.totals.seconds - float(rank.summary[names.RUN_WARM_UP])
        steps = rank.step_count - limits.WARM_UP_STEPS
        return found._replace(seconds=seconds / steps) if seconds > 0 and steps > 0 else found
