"""Waits for a batch that another thread or process has prefetched."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opentelemetry.instrumentation.pytorch.loop import batches, checkpoints

from torch_otel.probe import Call, Probe


def install(probe: Probe) -> None:
    def receive(call: Call) -> Iterator[None] | None:
        start = probe.loop.begin_handover()
        return None if start is None else wait(call, start)

    def wait(call: Call, start: float) -> Iterator[None]:
        yield
        if not checkpoints.is_saving(call.args[0]) and batches.is_batch(call.result):
            probe.loop.batch_handed_over(start)

    def patch(owner: str, method: str) -> Any:
        return lambda module: probe.observe(getattr(module, owner), method, receive)

    probe.when_imported("queue", patch("Queue", "get"))
    probe.when_imported("multiprocessing.queues", patch("Queue", "get"))
    probe.when_imported("concurrent.futures", patch("Future", "result"))
