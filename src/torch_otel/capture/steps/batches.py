"""Which of the batches that were fetched a step trained on, and when it waited for them.

Fetching is not training: prefetchers run ahead, and evaluation uses loaders too. So batches queue
for each pass over a loader, and a backward pass takes one from the pass that supplies training.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from torch_otel.model.records import Attributes, Epoch

_MOST_FETCHES = 512
_DEEPEST_PREFETCH = 4
_ADJACENT_S = 0.005


class Size(Struct, frozen=True, gc=False):
    """What a batch holds. 0 is unknown."""

    samples: int = 0
    tokens: int = 0


@dataclass(eq=False, slots=True)
class LoaderPass:
    """One pass over a data loader. A prefetching thread may fill it while another trains on it."""

    start: float
    batches: deque[Size] = field(default_factory=lambda: deque(maxlen=4096))
    """Those that were fetched and not yet trained on."""
    options: Attributes = field(default_factory=dict)
    """Such as its number of workers."""
    workers: Sequence[int] = ()
    fetched: int = 0
    """Batches that the fetching thread took since its last step."""
    given: int = 0
    """Batches in all."""
    fetched_at: float = 0.0
    exhausted: bool = False
    evaluating: bool = False
    in_use: bool = False
    """Whether the step under way has trained on it."""
    outruns_training: bool = False
    """Whether steps have been seen to fetch more batches than they have backward passes."""
    epoch: Epoch | None = None
    """Set once a step has trained on it."""


class Fetch(Struct, frozen=True):
    """One wait for a loader."""

    loader: LoaderPass
    start: float
    end: float
    opening: bool = False
    """It is `iter(loader)`, which starts the workers."""
    first: bool = False
    """The pass has given no batch before."""


class Prefetched:
    """The pass that a thread which never trains has last read. Every thread shares this."""

    latest: LoaderPass | None = None


class Batches:
    """One thread's view of the loaders. Only that thread calls it."""

    def __init__(self, prefetched: Prefetched) -> None:
        self.fetches: deque[Fetch] = deque(maxlen=_MOST_FETCHES)
        """This thread's waits that no step has claimed."""
        self.current: LoaderPass | None = None
        """What the last backward pass trained on."""
        self._own_latest: LoaderPass | None = None
        self._prefetched = prefetched

    def arrived(
        self, fetch: Fetch, size: Size | None, *, under_no_grad: bool, trains: bool
    ) -> None:
        """A loader returned. `size` is None where it gave no batch."""
        self.fetches.append(fetch)
        if fetch.opening:
            return
        loader, latest = fetch.loader, self._own_latest
        interrupts = latest and latest is not loader and latest.fetched and latest.batches
        if under_no_grad and loader.epoch is None and (loader.batches or interrupts):
            loader.evaluating = True
        if size is None:
            loader.exhausted = True
            return
        loader.batches.append(size)
        loader.fetched_at, loader.given = fetch.end, loader.given + 1
        if not loader.evaluating:
            self._own_latest = loader
            if not trains:
                self._prefetched.latest = loader

    def evaluation_ended(self) -> None:
        if (loader := self._latest()) and loader.epoch is None and loader.exhausted:
            loader.evaluating = True

    def source(self) -> LoaderPass | None:
        """What the backward pass under way, or the next, trains on."""
        current = self.current
        if current and current.batches and current.fetched:  # the usual case
            return current
        latest = self._latest()
        if latest and (latest.evaluating or not latest.batches):
            latest = None
        if current and current.batches:
            abandoned = latest and not (current.exhausted or latest.exhausted)
            return latest if abandoned else current
        return latest

    def waits(self, since: float) -> list[Fetch]:
        """The latest unbroken run of waits for training data."""
        if not self.fetches:
            return []
        source, last = self.source(), self.fetches[-1]
        if len(self.fetches) == 1 and last.loader is source and not last.opening:  # the usual case
            return [last] if last.start >= since else []
        latest, run = self._latest(), list[Fetch]()
        # A prefetcher may be into the next epoch while training finishes this one.
        upcoming = latest if latest and not latest.exhausted else None
        for fetch in reversed(self.fetches):
            if source is None or fetch.start < since:
                break
            adjacent = bool(run) and run[-1].start - fetch.end < _ADJACENT_S
            if fetch.loader is source or (source.exhausted and fetch.loader is upcoming):
                belongs = not fetch.opening or adjacent
            else:  # a loader zipped with ours
                other = fetch.loader
                belongs = adjacent and not other.exhausted and other.fetched <= source.fetched
            if not belongs:
                break
            run.append(fetch)
        return run[::-1]

    def take(self) -> tuple[LoaderPass, Size] | None:
        """The loader and size of the batch that a backward pass has used."""
        loader = self.source()
        if loader is None:
            return None
        self.current, loader.in_use = loader, True
        if self._prefetched.latest is loader is self._own_latest:
            self._prefetched.latest = None  # this thread fetched it for itself after all
        return loader, loader.batches.popleft()

    def for_evaluation(self) -> list[Fetch]:
        """The unclaimed fetches from loaders that supply no training."""
        return [
            fetch
            for fetch in self.fetches
            if fetch.loader.epoch is None
            and not fetch.opening
            and fetch.loader is not self.current
            and (fetch.loader.evaluating or fetch.loader.exhausted)
        ]

    def _latest(self) -> LoaderPass | None:
        """Another thread's pass counts only if this thread has fetched nothing since that began."""
        own, other = self._own_latest, self._prefetched.latest
        return other if other and (own is None or own.fetched_at < other.start) else own


def surplus(loader: LoaderPass, *, by_another_thread: bool) -> list[Size]:
    """At the end of a step that fetched more than one batch a backward pass: those to count."""
    first_step = loader.epoch is None
    catches_up = by_another_thread and not loader.outruns_training
    if (first_step or catches_up) and len(loader.batches) <= _DEEPEST_PREFETCH:
        return []  # a prefetcher filling up
    loader.outruns_training = not first_step
    extra = [] if first_step else list(loader.batches)  # at the start: skipped, as on a resume
    loader.batches.clear()
    return extra
