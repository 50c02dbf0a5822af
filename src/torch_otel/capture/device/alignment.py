"""Places the device's clock on the host's, with no synchronization."""

from __future__ import annotations

from collections.abc import Sequence

_GREATEST_DRIFT = 2e-4
"""Between the two clocks, as a ratio. Crystals are good to about 5e-5."""


class ClockAlignment:
    """Keeps the earliest placement in which no event is passed before it could have been.

    That is after the host recorded it, and after a read that found it unreached. Old evidence counts
    for a little less each second, so the placement follows drift either way. Durations never depend
    on it. Only the thread that is reading events may call it.
    """

    def __init__(self) -> None:
        self.offset = 0.0
        """What to add to the device's times."""
        self._latest: float | None = None
        self._unreached: tuple[float, float] | None = None

    def reached(self, marks: Sequence[tuple[float, float]]) -> None:
        """`marks` are the host's and the device's times of the events that were passed, in order."""
        least = max([host_time - time for host_time, time in marks])
        if self._unreached is not None and self._unreached[0] == marks[0][0]:
            least = max(least, self._unreached[1] - marks[0][1])
        age = 0.0 if self._latest is None else marks[-1][1] - self._latest
        self.offset, self._latest = max(least, self.offset - _GREATEST_DRIFT * age), marks[-1][1]

    def unreached(self, mark: float, asked_at: float) -> None:
        self._unreached = mark, asked_at
