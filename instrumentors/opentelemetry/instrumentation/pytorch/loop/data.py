"""Waits for data, from DataLoaders and from the iterators that frameworks are given."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from opentelemetry.instrumentation.pytorch.checks import Checks
from opentelemetry.instrumentation.pytorch.dynamo import unseen
from opentelemetry.instrumentation.pytorch.loop import batches
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, worker

from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.probe import Call, Probe, guarded, stored

if TYPE_CHECKING:
    from torch_otel.probe import LoaderPass

_contents = guarded(batches.contents)
_OPTIONS = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "batch_size")
_BATCH_SIZE, _PACKED = names.RUN_LOADER + "batch_size", names.RUN_LOADER + "packed"


def install(probe: Probe) -> None:
    passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
    iterators: list[type] = []

    def start_pass(call: Call) -> Iterator[None]:
        if probe.loop.fetching:
            return
        loader = probe.loop.new_loader_pass()
        loader.options.update(_options(call.args[0]))
        yield from _fetch(probe, call, loader, opening=True)
        if stored.is_a(call.result, *iterators):
            passes[call.result] = loader  # persistent workers reuse one iterator for every pass
        # Private: torch 2.8 to 2.16.
        if stored.is_a(call.result, dataloader._BaseDataLoaderIter) and (
            workers := stored.field(call.result, "_workers")
        ):
            probe.loop.loader_started_workers(loader, [each.pid for each in workers])

    def start_worker(call: Call) -> None:
        if (made_a_batch := probe.process.become_loader_worker()) is None:
            return

        def make_batch(call: Call) -> Iterator[None]:
            start = time.monotonic()
            yield
            made_a_batch(time.monotonic() - start)

        for fetcher in (
            fetch._MapDatasetFetcher,
            fetch._IterableDatasetFetcher,
        ):  # torch 2.8 to 2.16
            probe.observe(fetcher, "fetch", make_batch)

    def next_batch(call: Call) -> Iterator[None] | None:
        loop, iterator = probe.loop, call.args[0]
        if loop.fetching:
            return None
        loader = passes.get(iterator) or passes.setdefault(iterator, loop.new_loader_pass())
        return _fetch(probe, call, loader)

    def patch(loader: type, iterator: type, method: str = "__next__") -> None:
        iterators.append(iterator)
        probe.observe(loader, "__iter__", start_pass)
        probe.observe(iterator, method, next_batch)

    def patch_stateful(module: Any) -> None:
        probe.observe(module.StatefulDataLoader, "__iter__", start_pass)

    patch(dataloader.DataLoader, dataloader._BaseDataLoaderIter)  # torch 2.8 to 2.16
    probe.observe(worker, "_worker_loop", start_worker)  # torch 2.8 to 2.16
    probe.when_imported("torchdata.stateful_dataloader", patch_stateful)
    probe.when_imported(
        "torchdata.nodes.loader", lambda m: patch(m.Loader, m.LoaderIterator, "next")
    )


def _options(loader: object) -> Attributes:
    made = stored.fields(loader)
    options = {name: made[name] for name in _OPTIONS if type(made.get(name)) in (int, bool)}
    if "dataset" in made:
        options["dataset"] = type(made["dataset"]).__name__
    return {names.RUN_LOADER + name: value for name, value in options.items()}


def _fetch(
    probe: Probe, call: Call, loader: LoaderPass, *, opening: bool = False
) -> Iterator[None]:
    loop = probe.loop
    start = loop.begin_fetch()
    try:
        yield
    finally:
        found = None
        if not opening and call.error is None:
            found = _contents(call.result, loader.options.get(_BATCH_SIZE))
        samples, tokens, packed = found or batches.Contents()
        if packed:
            loader.options[_PACKED] = True
        no_grad = not torch.is_grad_enabled()
        if (checks := Checks.current) and checks.inputs.is_due and found and not no_grad:
            checks.fetched(call.result)
        loop.end_fetch(
            loader, start, call.error, samples, tokens, opening=opening, under_no_grad=no_grad
        )


class Watched:
    """An iterator that passes everything through, and times `next`."""

    __slots__ = ("__weakref__", "_iterator", "_next")

    def __init__(self, iterator: Any, timed_next: Callable[[Any], Any]) -> None:
        self._iterator, self._next = iterator, timed_next

    def __iter__(self) -> Watched:
        return self

    @unseen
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

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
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
            known = self._passes[id(consumer)] = _Pass(self._probe, iterator)
        return known.watched(iterator)


class _Pass:
    def __init__(self, probe: Probe, iterator: Any) -> None:
        self._probe, self._id, self._loader = probe, id(iterator), probe.loop.new_loader_pass()
        self._alive: Callable[[], object] = lambda: True
        if type(iterator).__weakrefoffset__:
            self._alive = weakref.ref(iterator)
        self._watched: Callable[[], Watched | None] = lambda: None
        self._timed_next = probe.observed(next, self._next_batch)

    def reads(self, iterator: Any) -> bool:
        return self._id == id(iterator) and self._alive() is not None

    def watched(self, iterator: Any) -> Watched:
        watched = self._watched() or Watched(iterator, self._timed_next)
        self._watched = weakref.ref(watched)
        return watched

    def _next_batch(self, call: Call) -> Iterator[None]:
        if self._probe.loop.fetching:
            return
        if self._loader.exhausted and not self._loader.batches:  # a new iterator at an old address
            self._loader = self._probe.loop.new_loader_pass()
        yield from _fetch(self._probe, call, self._loader)
