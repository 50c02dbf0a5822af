"""Rate limits for what a rank traces on its own decision."""

from __future__ import annotations

from time import perf_counter


class RateLimit:
    def __init__(self, burst: int, every_s: float) -> None:
        self._burst, self._every_s = burst, every_s
        self._tokens, self._counted_at = float(burst), perf_counter()

    def allows(self) -> bool:
        now = perf_counter()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) / self._every_s)
        self._counted_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
