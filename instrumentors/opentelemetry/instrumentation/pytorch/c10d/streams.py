"""Waits for another stream, which is how FSDP and DeepSpeed wait for their collectives.

`wait_stream`, `wait_event` and `record_event` all come down to two methods of an event. torch 2.8 to 2.16.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torch_otel.model.records import Issued
from torch_otel.probe import Call, Probe


def install(probe: Probe) -> None:
    follows: WeakKeyDictionary[Any, Sequence[Issued]] = WeakKeyDictionary()
    """The job's events that come after calls which compute has not waited for."""

    def stream_of(call: Call) -> int | None:
        stream = call.argument(1, "stream")
        return probe.communication.current_stream() if stream is None else int(stream.stream_id)

    def record(call: Call) -> None:
        communication = probe.communication
        if communication.has_side_calls and (stream := stream_of(call)) is not None:
            if calls := communication.carried_by(stream):
                follows[call.args[0]] = calls
            else:
                follows.pop(call.args[0], None)

    def waiting(stream: int | None, calls: Sequence[Issued] | None) -> Iterator[None]:
        communication = probe.communication
        if calls and (began := communication.begin_stream_wait(stream, calls)):
            try:
                yield
            finally:
                communication.end_wait(began)

    def wait(call: Call) -> Iterator[None]:
        if (calls := follows.get(call.args[0])) and (stream := stream_of(call)) is not None:
            yield from waiting(stream, calls)

    def host_waits_for_event(call: Call) -> Iterator[None]:
        yield from waiting(None, follows.get(call.args[0]))

    def host_waits_for_stream(call: Call) -> Iterator[None]:
        yield from waiting(None, probe.communication.carried_by(call.args[0].stream_id))

    def host_waits_for_device(_: Call) -> Iterator[None]:
        yield from waiting(None, probe.communication.carried_by(None))

    built_for = torch.accelerator.current_accelerator()
    if built_for is not None and built_for.type in ("cuda", "xpu"):
        module = getattr(torch, built_for.type)
        probe.observe(module.Event, "record", record)
        probe.observe(module.Event, "wait", wait)
        probe.observe(module.Event, "synchronize", host_waits_for_event)
        probe.observe(module.Stream, "synchronize", host_waits_for_stream)
        # Private. Dynamo knows the public functions by their identity.
        for name in (f"_{built_for.type}_synchronize", "_accelerator_synchronizeDevice"):
            probe.observe(torch._C, name, host_waits_for_device)
