"""What has been taken from the tape and not yet read, cut at the ends of steps."""

from __future__ import annotations

from collections import deque

from msgspec import Struct

from torch_otel.model.records import StepEnded
from torch_otel.model.sites import NEWS, STEP, WIDTH, Entries

_LONGEST = 100_000 * WIDTH


class Unread(Struct):
    """One step."""

    entries: Entries
    """From the end of the one before."""
    ended: StepEnded
    is_plain: bool
    """It has no other record, adds nothing to the step before, and none of it has been read."""


class Tail:
    """Its last step stays until the next has ended, since that may add to it. Only our thread uses it.

    So a stall or a failure finds the latest steps here, and builds their objects then.
    """

    def __init__(self) -> None:
        self.steps: deque[Unread] = deque()
        self._rest: Entries = []
        self._is_plain = False

    @property
    def may_wait(self) -> bool:
        """Not once some of the step under way has been read, nor when it is very long."""
        length = len(self._rest) + sum([len(step.entries) for step in self.steps])
        return length < _LONGEST and (self._is_plain or bool(self.steps))

    def add(self, entries: Entries) -> Entries:
        """Returns the news among them, which needn't wait."""
        news, start = [], 0
        for at in [at * WIDTH for at, site in enumerate(entries[::WIDTH]) if type(site) is str]:
            site, end = entries[at], at + WIDTH
            if site is STEP:
                ended, own = entries[end - 1], self._rest + entries[start:end]
                self.steps.append(Unread(own, ended, self._is_plain and not ended.extends))
                self._rest, self._is_plain, start = [], True, end
            elif site is NEWS:
                self._rest += entries[start:at]
                news += entries[at:end]
                start = end
            else:
                self._is_plain = False
        self._rest += entries[start:]
        return news

    def take_all(self) -> list[Entries]:
        parts = [*(step.entries for step in self.steps), self._rest]
        self.steps, self._rest, self._is_plain = deque(), [], self._is_plain and not self._rest
        return parts
