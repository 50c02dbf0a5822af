"""Which of the batches that were fetched a step trained on, and when it waited for them.

Fetching is not training: prefetchers run ahead, and evaluation uses loaders too. So batches queue
per pass over a loader, and a backward pass takes them from the one that feeds training.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_otel.capture.device import DeviceClock, Mark
from torch_otel.model.records import Epoch

_MOST_FETCHES = 512
_DEEPEST_PREFETCH = 4
_ADJACENT_S = 0.005


@dataclass(eq=False, slots=True)
class Feed:
    """One pass over a data loader."""

    start: float
    batches: deque[int] = field(default_factory=lambda: deque(maxlen=4096))
    """The samples in each batch that was fetched and not yet trained on."""
    fetched: int = 0
    """Batches that the training thread fetched since the last step."""
    exhausted: bool = False
    evaluating: bool = False
    epoch: Epoch | None = None
    """Set once a step has trained on it."""


class Fetch(NamedTuple):
    feed: Feed
    start: float
    end: float
    opening: bool = False
    """`iter(loader)`, which starts the workers."""
    marks: tuple[Mark | None, Mark | None] = (None, None)


class Feeds:
    def __init__(self, clock: DeviceClock) -> None:
        self.fetches: deque[Fetch] = deque()
        """The training thread's waits that no step has claimed."""
        self.current: Feed | None = None
        self._latest: Feed | None = None
        self._clock = clock

    def arrived(self, feed: Feed, samples: int | None, *, under_no_grad: bool) -> None:
        """A loader gave a batch, or with `samples` None had no more."""
        latest = self._latest
        interrupts = latest is not None and latest is not feed and latest.fetched and latest.batches
        if under_no_grad and feed.epoch is None and (feed.batches or interrupts):
            feed.evaluating = True
        if samples is None:
            feed.exhausted = True
        else:
            feed.batches.append(samples)
            self._latest = latest if feed.evaluating else feed

    def waited(self, fetch: Fetch) -> None:
        if len(self.fetches) == _MOST_FETCHES:
            self._clock.release(*self.fetches.popleft().marks)
        self.fetches.append(fetch)

    def evaluation_ended(self) -> None:
        if (feed := self._latest) and feed.epoch is None and feed.exhausted:
            feed.evaluating = True

    def source(self) -> Feed | None:
        """The feed that the pass under way trains on."""
        current, latest = self.current, self._latest
        if latest and (latest.evaluating or not latest.batches):
            latest = None
        if current and current.batches:
            abandoned = latest and not (current.exhausted or current.fetched or latest.exhausted)
            return latest if abandoned else current
        return latest

    def waits(self, since: float) -> list[Fetch]:
        """The latest unbroken run of waits for training data."""
        if not self.fetches:
            return []
        source, run = self.source(), list[Fetch]()
        # A prefetcher may be into the next epoch while training finishes this one.
        upcoming = self._latest if self._latest and not self._latest.exhausted else None
        for fetch in reversed(self.fetches.copy()):
            if source is None or fetch.start < since:
                break
            adjacent = bool(run) and run[-1].start - fetch.end < _ADJACENT_S
            if fetch.feed is source or (source.exhausted and fetch.feed is upcoming):
                belongs = not fetch.opening or adjacent
            else:  # a loader zipped with ours
                other = fetch.feed
                belongs = adjacent and not other.exhausted and other.fetched <= source.fetched
            if not belongs:
                break
            run.append(fetch)
        return run[::-1]

    def forget_waits(self) -> None:
        while self.fetches:
            self._clock.release(*self.fetches.popleft().marks)

    def take(self) -> tuple[Feed, int] | None:
        """The feed and samples of the batch that a backward pass has used."""
        feed = self.source()
        if feed is None:
            return None
        self.current = feed
        return feed, feed.batches.popleft()

    def evaluation_end(self, since: float) -> float | None:
        """When a loader that feeds no training was last read, if one was."""
        foreign = (f for f in self.fetches if f.start >= since and not f.opening)
        ends = [
            f.end
            for f in foreign
            if f.feed.epoch is None
            and f.feed is not self.current
            and (f.feed.evaluating or f.feed.exhausted)
        ]
        return max(ends, default=None)

    def settle(self, feed: Feed, used: int, *, first_step: bool) -> int:
        """At a step's end: the samples of the batches that it fetched beyond one a pass."""
        if feed.fetched <= used:
            return 0
        if first_step and len(feed.batches) <= _DEEPEST_PREFETCH:
            return 0  # a prefetcher filling up
        extra = 0 if first_step else sum(feed.batches)  # at the start: skipped, as on a resume
        feed.batches.clear()
        return extra
