"""Waits for a batch that another thread or process has prefetched."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from opentelemetry.instrumentation.pytorch.loop import batches, checkpoints

from torch_otel.probe import Call, Probe, stored


def install(probe: Probe) -> None:
    feeding: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    """The bounded queues that batches have come out of, by address."""
    producers = threading.local()

    def give(call: Call) -> Iterator[None] | None:
        return time_since_last_batch() if id(call.args[0]) in feeding else None

    def time_since_last_batch() -> Iterator[None]:
        if since := getattr(producers, "free_since", None):
            probe.loop.batch_prefetched(time.monotonic() - since)
        yield
        producers.free_since = time.monotonic()

    def receive(call: Call) -> Iterator[None] | None:
        start = probe.loop.begin_handover()
        return None if start is None else wait(call, start)

    def wait(call: Call, start: float) -> Iterator[None]:
        yield
        if not checkpoints.is_saving(call.args[0]) and batches.is_batch(call.result):
            probe.loop.batch_handed_over(start)
            if stored.field(call.args[0], "maxsize"):
                feeding[id(call.args[0])] = call.args[0]

    def patch(owner: str, method: str) -> Any:
        return lambda module: probe.observe(getattr(module, owner), method, receive)

    probe.when_imported("queue", patch("Queue", "get"))
    probe.when_imported("queue", lambda module: probe.observe(module.Queue, "put", give))
    probe.when_imported("multiprocessing.queues", patch("Queue", "get"))
    probe.when_imported("concurrent.futures", patch("Future", "result"))
