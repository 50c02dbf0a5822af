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
