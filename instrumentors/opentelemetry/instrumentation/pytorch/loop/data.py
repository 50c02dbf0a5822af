"""Waits for data, from DataLoaders and from the iterators that frameworks are given."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.loop import batches
from opentelemetry.instrumentation.pytorch.observing import Call, observe, observed
from torch.utils.data import dataloader

from torch_otel.capture.device import Mark
from torch_otel.capture.feeds import Feed, Fetch
from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.lifecycle.runtime import Runtime


class _Local(threading.local):
    fetching = False
    """A loader inside a loader is part of the outer one's wait."""


local = _Local()
_count = guarded(batches.samples)


def install(patches: Patches, runtime: Runtime) -> None:
    feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()

    def start_pass(call: Call) -> Iterator[None]:
        if local.fetching:
            return
        feed = Feed(perf_counter())
        yield from _fetch(runtime.recorder, call, feed, opening=True)
        if isinstance(call.result, dataloader._BaseDataLoaderIter):
            feeds[call.result] = feed  # persistent workers reuse one iterator for every pass

    def next_batch(call: Call) -> Iterator[None] | None:
        if local.fetching:
            return None
        feed = feeds.get(call.args[0]) or feeds.setdefault(call.args[0], Feed(perf_counter()))
        return _fetch(runtime.recorder, call, feed)

    observe(patches, dataloader.DataLoader, "__iter__", start_pass)
    observe(patches, dataloader._BaseDataLoaderIter, "__next__", next_batch)  # torch 2.8 to 2.16


def _fetch(recorder: Recorder, call: Call, feed: Feed, *, opening: bool = False) -> Iterator[None]:
    def mark() -> Mark | None:
        return recorder.device.mark() if threading.get_ident() == recorder.training_thread else None

    start, start_mark = perf_counter(), mark()
    local.fetching = True
    yield
    local.fetching = False
    fetch = Fetch(feed, start, perf_counter(), opening, (start_mark, mark()))
    if opening or isinstance(call.error, StopIteration):
        samples = None
    elif call.error is None:
        samples = _count(call.result) or 0
    else:
        recorder.device.release(*fetch.marks)
        return
    evaluating = not (torch.is_grad_enabled() or recorder.steps.declared)
    recorder.steps.fetched(fetch, samples, under_no_grad=evaluating)


class Watched:
    """An iterator that passes everything through, and times `next`."""

    __slots__ = ("__weakref__", "_iterator", "_next")

    def __init__(self, iterator: Any, timed_next: Callable[[Any], Any]) -> None:
        self._iterator, self._next = iterator, timed_next

    def __iter__(self) -> Watched:
        return self

    def __next__(self) -> Any:
        return self._next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return iter, (self._iterator,)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._iterator)


class Watcher:
    """Gives a consumer the same `Watched` for the same iterator: pipelines tell epochs by identity.

    It holds neither, so a loader's workers end when they would without us.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._passes: dict[int, _Pass] = {}

    def watch(self, consumer: object, iterator: Any) -> Any:
        # We see into a DataLoader anyway, and an object that has a length is no plain iterator.
        kind = type(iterator)
        if kind is Watched or issubclass(kind, dataloader._BaseDataLoaderIter):
            return iterator
        if not hasattr(kind, "__next__") or hasattr(kind, "__len__"):
            return iterator
        known = self._passes.get(id(consumer))
        if known is None:
            weakref.finalize(consumer, self._passes.pop, id(consumer), None)
        if known is None or not known.reads(iterator):
            known = self._passes[id(consumer)] = _Pass(self._runtime, iterator)
        return known.watched(iterator)


class _Pass:
    def __init__(self, runtime: Runtime, iterator: Any) -> None:
        self._runtime, self._id, self._feed = runtime, id(iterator), Feed(perf_counter())
        self._alive: Callable[[], object] = lambda: True
        if type(iterator).__weakrefoffset__:
            self._alive = weakref.ref(iterator)
        self._watched: Callable[[], Watched | None] = lambda: None
        self._timed_next = observed(runtime.patches, next, self._next_batch)

    def reads(self, iterator: Any) -> bool:
        return self._id == id(iterator) and self._alive() is not None

    def watched(self, iterator: Any) -> Watched:
        watched = self._watched() or Watched(iterator, self._timed_next)
        self._watched = weakref.ref(watched)
        return watched

    def _next_batch(self, call: Call) -> Iterator[None]:
        if local.fetching:
            return
        if self._feed.exhausted and not self._feed.batches:  # a new iterator at an old address
            self._feed = Feed(perf_counter())
        yield from _fetch(self._runtime.recorder, call, self._feed)
