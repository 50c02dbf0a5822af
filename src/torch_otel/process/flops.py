"""A step's floating-point operations, against what its device could have done in that time."""

from __future__ import annotations

from collections.abc import Iterator

from torch_otel.model import names, peaks
from torch_otel.model.records import Attributes
from torch_otel.process.metrics.series import Point
from torch_otel.process.state import RankState
from torch_otel.process.steps.measuring import Figures


class Flops:
    """Only our thread writes it. The SDK's reader may call `points` from its own."""

    def __init__(self, state: RankState, peak: float | None) -> None:
        """`peak` is the user's setting, which outranks the table."""
        self._state, self._set_peak = state, peak
        self._peak, self._count, self._source = peak, 0.0, ""
        self._utilization: float | None = None

    def add_step(self, figures: Figures, trainer_count: float) -> None:
        state = self._state
        count, source = figures.items.get("flops") or trainer_count, "given"
        if not count and state.totals.stage is None:  # a stage has only part of the model
            per_token = state.run_notes.get(names.RUN_FLOPS_PER_TOKEN, 0)
            count, source = per_token * figures.items.get("tokens", 0), "estimated"
        if not count or (source == "estimated" and self._source == "given"):
            return
        if source != self._source:
            self._count, self._source = 0.0, source
            self._peak = self._set_peak or peaks.of(state.run_notes.get(names.RUN_DEVICE, ""))
        count /= state.calls.layout.ranks_sharing_samples  # each of them counts the whole batch
        self._count += count
        if self._peak and (seconds := sum(figures.spent)) > 0:
            self._utilization = count / seconds / self._peak

    def points(self) -> Iterator[Point]:
        if self._utilization is not None:
            yield names.FLOPS_UTILIZATION, self._utilization, {names.FLOPS_SOURCE: self._source}

    def attributes(self) -> Attributes:
        known = {
            names.RUN_FLOPS: self._count,
            names.FLOPS_SOURCE: self._source,
            names.RUN_FLOPS_PEAK: self._peak,
        }
        return {name: value for name, value in known.items() if value and self._count}
