"""Places the device's clock on the host's, with no synchronization."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

_GREATEST_DRIFT = 2e-4
"""Between the two clocks, as a ratio. Crystals are good to about 5e-5."""
_JITTER_S = 20e-6


class ClockAlignment:
    """Keeps the earliest placement in which no event is passed before it could have been.

    That is after the host recorded it, and after a read that found it unreached. Old evidence counts
    for a little less each second in which the device catches up with the host, so the placement follows
    drift either way, and a lag that never ends isn't taken for drift. Durations never depend on it.
    Only the thread that is reading events may call it.
    """

    def __init__(self) -> None:
        self.offset = 0.0
        """What to add to the device's times."""
        self._latest: list[tuple[float, float]] = []
        self._caught_up_at: float | None = None
        self._unreached: tuple[float, float] | None = None

    def reached(self, marks: Sequence[tuple[float, float]]) -> None:
        """`marks` are the host's and the device's times of the events that were passed, in order."""
        least = max([host_time - time for host_time, time in marks])
        if self._unreached is not None and self._unreached[0] == marks[0][0]:
            least = max(least, self._unreached[1] - marks[0][1])
        recent, now, age = [*self._latest, *marks], marks[-1][1], 0.0
        if _shows_catching_up(recent):
            age, self._caught_up_at = now - (self._caught_up_at or now), now
        kept = self.offset - _GREATEST_DRIFT * age if self._latest else least
        self.offset, self._latest = max(least, kept), recent[-2:]

    def unreached(self, mark: float, asked_at: float) -> None:
        self._unreached = mark, asked_at


def _shows_catching_up(marks: Sequence[tuple[float, float]]) -> bool:
    """Where its lag is least, a device with a backlog passes a mark at once, and an idle one waits for it.

    The last mark can't tell, since the lag may fall further.
    """
    nearest = max(marks, key=lambda mark: mark[0] - mark[1])
    return any(
        (device - host) - (nearest[1] - nearest[0])
        < _JITTER_S + _GREATEST_DRIFT * abs(host - nearest[0])
        and _JITTER_S < (host - last_host) / 2 <= device - last_device
        for (last_host, last_device), (host, device) in pairwise(marks[:-1])
    )
