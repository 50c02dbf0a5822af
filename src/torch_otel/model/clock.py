"""The source of every time in a record. Tests pass in a clock that they move by hand."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    """Any thread may read it."""

    now: Callable[[], float]
    """Seconds that never run backwards."""
    wall_ns: Callable[[], int]
    """Nanoseconds since 1970, which only spans' timestamps need."""


SYSTEM_CLOCK = Clock(time.perf_counter, time.time_ns)


def read_epoch_ns(clock: Clock) -> int:
    """What the wall clock read when `now` was 0. It moves when the wall clock is set."""
    for _ in range(3):
        before, wall_ns, after = clock.now(), clock.wall_ns(), clock.now()
        if after - before < 0.001:  # or we lost the core in between
            break
    return wall_ns - int(after * 1e9)
