"""Which threads work for us, and how they share the GIL with the job's.

The job lets go of the GIL in every torch call, and a busy thread then keeps it for 5 ms. So a step
of twenty calls would wait out all of a second's bulk work. In slices, many steps wait a little.
"""

from __future__ import annotations

import threading
import time

_NAMES = ("torch-otel", "Otel")
_SLICE_S = _REST_S = 0.001
_LONGEST_S = 0.25
"""Work that has taken this long goes on without rests, or it could fall behind the job."""


def is_ours(thread: threading.Thread) -> bool:
    """The SDK's threads count too."""
    return thread.name.startswith(_NAMES)


class Slices:
    """For one piece of bulk work. A job's thread that has asked to flush takes no rests."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._until = self._began + _LONGEST_S if is_ours(threading.current_thread()) else 0.0

    def rest_if_due(self) -> None:
        if self._began + _SLICE_S < time.monotonic() < self._until:
            time.sleep(_REST_S)
            self._began = time.monotonic()
