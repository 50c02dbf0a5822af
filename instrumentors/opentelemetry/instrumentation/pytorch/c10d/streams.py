"""Waits of one stream for another, which is how FSDP waits for its collectives.

`wait_stream`, `wait_event` and `record_event` all come down to these two methods. torch 2.8 to 2.16.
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

    def wait(call: Call) -> Iterator[None]:
        if (calls := follows.get(call.args[0])) and (stream := stream_of(call)) is not None:
            communication = probe.communication
            if began := communication.begin_stream_wait(stream, calls):
                try:
                    yield
                finally:
                    communication.end_wait(began)

    built_for = torch.accelerator.current_accelerator()
    if built_for is not None and built_for.type in ("cuda", "xpu"):
        event = getattr(torch, built_for.type).Event
        probe.observe(event, "record", record)
        probe.observe(event, "wait", wait)
