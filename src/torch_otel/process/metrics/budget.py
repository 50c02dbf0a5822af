"""Where all of a rank's time has gone, from the start of its process."""

from __future__ import annotations

from collections.abc import Iterator

from torch_otel.capture.system import cpu
from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.process.metrics.series import Point
from torch_otel.process.steps.measuring import Batch

_RENAMED = {**dict.fromkeys(names.COMPUTE, "compute"), "waiting": "communication"}
# What follows a batch's arrival works on it: augmentation, a copy, or a frozen encoder.
_RENAMED["preparing"] = "compute"


class Budget:
    """Only our thread writes it. The SDK's reader may call `points` from its own."""

    def __init__(self, started_at: float) -> None:
        self._started_at = started_at
        self._seconds: dict[str, float] = {}
        self._last_end = self._teardown = 0.0
        self._has_trained = False
        self._queued_before = cpu.queued_seconds()

    def add(self, batch: Batch) -> None:
        if not self._seconds:
            setup = max(batch.steps[0].start - self._started_at, 0.0)
            self._seconds = {**dict.fromkeys(names.ACTIVITIES, 0.0), "setup": setup}
        self._has_trained |= batch.mode == "train"
        evaluates = self._has_trained and batch.mode != "train"
        for part, seconds in batch.spent.items():
            self._seconds["evaluation" if evaluates else _RENAMED.get(part, part)] += sum(seconds)
        self._last_end = batch.steps[-1].end

    def close(self, now: float) -> None:
        """What follows the last step counts as set-up too."""
        if self._seconds:
            self._teardown = max(now - self._last_end, 0.0)
            self._seconds["setup"] += self._teardown

    def points(self) -> Iterator[Point]:
        for activity, seconds in self._seconds.copy().items():
            yield names.TRAINING_TIME, seconds, {names.ACTIVITY: activity}

    def attributes(self) -> Attributes:
        if not self._seconds:
            return {}
        found = {names.RUN_TIME + activity: round(s, 5) for activity, s in self._seconds.items()}
        if self._teardown:
            found[names.RUN_TEARDOWN] = round(self._teardown, 5)
        if self._queued_before is not None and (queued := cpu.queued_seconds()):
            found[names.RUN_CPU_QUEUED] = round(queued - self._queued_before, 5)
        return found
