"""Waits for another stream, which is how FSDP and DeepSpeed wait for their collectives.

`wait_stream`, `wait_event` and `record_event` all come down to two methods of an event. torch 2.8 to 2.16.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.dynamo import unseen
from torch.compiler import is_dynamo_compiling

from torch_otel.model.sites import Began, Issued
from torch_otel.probe import Call, Function, Probe, guarded

_FOLLOWS = "_torch_otel_follows"
"""On an event of the job's: the calls before it that compute had not waited for."""


def install(probe: Probe) -> None:
    patches = probe.patches

    @guarded
    def recorded(event: Any, stream: Any) -> None:
        communication = probe.communication
        if communication.unawaited.by_stream:
            number = communication.current_stream() if stream is None else stream.stream_id
            if number is not None:
                setattr(event, _FOLLOWS, communication.unawaited.on(number))

    @guarded
    def begin_wait(calls: Sequence[Issued], stream: Any) -> Began | None:
        communication = probe.communication
        number = communication.current_stream() if stream is None else stream.stream_id
        return None if number is None else communication.begin_stream_wait(number, calls)

    @guarded
    def end_wait(began: Began) -> None:
        probe.communication.end_wait(began)

    # FSDP calls these two thousands of times in a step, so they do without `probe.observe`.

    def watch_record(original: Function) -> Function:
        @unseen
        def record(self: Any, stream: Any = None) -> Any:
            result = original(self, stream)
            if not is_dynamo_compiling() and patches.active:
                recorded(self, stream)
            return result

        return record

    def watch_wait(original: Function) -> Function:
        @unseen
        def wait(self: Any, stream: Any = None) -> Any:
            calls = None if is_dynamo_compiling() else getattr(self, _FOLLOWS, None)
            began = begin_wait(calls, stream) if calls and patches.active else None
            try:
                return original(self, stream)
            finally:
                if began is not None:
                    end_wait(began)

        return wait

    def host_waits(calls: Sequence[Issued]) -> Iterator[None]:
        communication = probe.communication
        if calls and (began := communication.begin_stream_wait(None, calls)):
            try:
                yield
            finally:
                communication.end_wait(began)

    def host_waits_for_event(call: Call) -> Iterator[None]:
        yield from host_waits(getattr(call.args[0], _FOLLOWS, ()))

    def host_waits_for_stream(call: Call) -> Iterator[None]:
        yield from host_waits(probe.communication.unawaited.on(call.args[0].stream_id))

    def host_waits_for_device(_: Call) -> Iterator[None]:
        yield from host_waits(probe.communication.unawaited.on(None))

    built_for = torch.accelerator.current_accelerator()
    if built_for is not None and built_for.type in ("cuda", "xpu"):
        module = getattr(torch, built_for.type)
        patches.wrap(module.Event, "record", watch_record)
        patches.wrap(module.Event, "wait", watch_wait)
        probe.observe(module.Event, "synchronize", host_waits_for_event)
        probe.observe(module.Stream, "synchronize", host_waits_for_stream)
        # Private. Dynamo knows the public functions by their identity.
        for name in (f"_{built_for.type}_synchronize", "_accelerator_synchronizeDevice"):
            probe.observe(torch._C, name, host_waits_for_device)
