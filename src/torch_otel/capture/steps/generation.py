"""Recognizes generation between updates, as in reinforcement learning."""

from __future__ import annotations

_LEAST_TOKENS = 4
_RAREST = 32
"""In steps. Generating less often than this is sampling for the eye, which is evaluation."""


class Generation:
    """A model that generates embeds, with no gradient, one new token or a sequence that has grown by one.

    A teacher or an evaluation embeds whole batches. Only one thread calls it.
    """

    def __init__(self) -> None:
        self.since: float | None = None
        """When this thread first embedded with no gradient, since it last trained."""
        self.until = 0.0
        self._length = self._tokens = self._last_step = 0

    def embedded(self, length: int, now: float) -> None:
        self._tokens += length == self._length + 1 or (length == 1 and self._length > 0)
        self._length, self.until = length, now

    def take(self, step: int) -> tuple[bool, float] | None:
        """Training goes on. If there was generation: whether it was a rollout, and when it began."""
        since, tokens = self.since, self._tokens
        self.since, self._length, self._tokens = None, 0, 0
        if since is None or tokens < _LEAST_TOKENS:
            return None
        is_rollout, self._last_step = step - self._last_step <= _RAREST, step
        return is_rollout, since
