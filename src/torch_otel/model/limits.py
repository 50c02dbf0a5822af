"""Limits on what a rank keeps, and on what it traces on its own decision."""

from __future__ import annotations

from torch_otel.model.clock import Clock

MOST_TEXT = 8192
"""Characters in one attribute."""
WRAPPERS_MARK = " (hidden from warnings, as importlib._bootstrap is)"
"""It is in the file name of each wrapper of ours. Their frames are left out of stacks."""
PREFETCHED_BATCHES = 32
"""A loop may fetch this many ahead of its first step, and still train on them."""
WARM_UP_STEPS = 2
"""DDP settles its buckets in this many steps, and caches and allocators fill."""


class RateLimit:
    """Allows a burst, and then one more each `every_s`. Only one thread may use it."""

    def __init__(self, clock: Clock, burst: int, every_s: float) -> None:
        self._now, self._burst, self._every_s = clock.now, burst, every_s
        self._tokens, self._counted_at = float(burst), clock.now()

    def allows(self) -> bool:
        now = self._now()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) / self._every_s)
        self._counted_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def admit(known: set[str], label: str, most: int) -> str:
    """The label itself if it is among the first `most` that were seen, and otherwise `other`."""
    if len(known) < most:
        known.add(label)
    return label if label in known else "other"
