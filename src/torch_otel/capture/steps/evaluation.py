"""Recognizes evaluation in a loop that doesn't announce it."""

from __future__ import annotations

from torch_otel.capture.steps.batches import Fetch


class Evaluation:
    """The signs of it that one thread has given since it last trained. Only that thread calls it.

    They are a model in evaluation mode, a forward pass with no gradients, and a loader that supplies
    no training.
    """

    def __init__(self) -> None:
        self.since: float | None = None
        self.until: float | None = None
        self.trained_at = 0.0
        self._last_step = -1

    def take(
        self, read: list[Fetch], waits: list[Fetch], step: int, now: float
    ) -> tuple[float, float] | None:
        """Training goes on. `read` are the fetches for evaluation, and `waits` those for training."""
        times = [self.since, self.until] if self.since and self.until else []
        trained_at, self.trained_at = self.trained_at, now
        self.since = self.until = None
        if not (times or read):
            return None
        # Generating rollouts or running a teacher looks the same, but comes with every step.
        is_habit, self._last_step = step - self._last_step <= 1, step
        if is_habit and not read:
            return None
        if read:
            opened = read[0].loader.start
            times += [opened if opened > trained_at else read[0].start, read[-1].end]
        start, end = min(times), max(times)
        if waits and waits[0].start > start:  # `train()` may come after the next batch
            end = min(end, waits[0].start)
        return start, end
