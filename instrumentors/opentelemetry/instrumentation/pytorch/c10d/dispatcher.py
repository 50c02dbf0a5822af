"""The dispatcher tap: a kernel over each `c10d` operator. It works on every supported torch."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.pytorch.c10d import kernels
from opentelemetry.instrumentation.pytorch.c10d.calls import Tracker
from opentelemetry.instrumentation.pytorch.c10d.groups import Groups, Known
from opentelemetry.instrumentation.pytorch.c10d.kinds import Kind, kind_of
from opentelemetry.instrumentation.pytorch.c10d.waits import Launch
from opentelemetry.instrumentation.pytorch.dynamo import unseen
from torch._C import DisableTorchFunction
from torch.distributed import ProcessGroup, Work

from torch_otel.probe import (
    Function,
    Probe,
    guarded,
)

_ABSENT = 1000
"""The position of an argument that an operator lacks."""


def install(
    probe: Probe, groups: Groups, tracker: Tracker, only: Collection[str] | None = None
) -> None:
    for name, operator in kernels.operators("c10d"):
        if (kind := kind_of(name)) and (only is None or name in only):
            kernels.register(probe, "c10d", name, _kernel(operator, kind, groups, tracker))


def _kernel(operator: Any, kind: Kind, groups: Groups, tracker: Tracker) -> Function:
    proceed, below = operator._handle.redispatch_boxed, kernels.BELOW
    local = tracker.waits.local
    arguments = [argument.name for argument in operator._schema.arguments]

    def position(*stems: str) -> int:
        return next((i for i, name in enumerate(arguments) if name.startswith(stems)), _ABSENT)

    group_at, async_at = position("process_group"), position("async_op")
    peer_at = position("root_rank", "dst", "src")
    inputs_at = _ABSENT if kind.name == "recv" else position("input", "tensors")
    outputs_at = position("tensors") if kind.name == "recv" else position("output")
    returns_work = bool(operator._schema.returns)

    @guarded
    def issue(group: Any, args: tuple[Any, ...]) -> Launch | None:
        inputs = _flat(args[inputs_at]) if inputs_at != _ABSENT else ()
        outputs = _flat(args[outputs_at]) if outputs_at != _ABSENT else ()
        if (tensors := inputs or outputs) and tensors[0].is_meta:
            return None
        known = groups.of(ProcessGroup.unbox(args[group_at]) if group is None else group)
        peer = args[peer_at] if peer_at != _ABSENT else -1
        # Trailing arguments that have their default, here True, are left off.
        synchronous = async_at < len(args) and not args[async_at]
        if not returns_work:  # a monitored barrier, which is Gloo's
            known, synchronous = Known(known.sequences, on_streams=False, on_host=True), True
        return tracker.issue(known, kind, inputs, outputs, peer, synchronous, group is not None)

    @guarded
    def unbox_and_launch(launch: Launch, result: Any) -> None:
        boxed = result[-1] if type(result) is tuple else result
        on_host = boxed is not None and not launch.on_device
        tracker.launched(launch, Work.unbox(boxed) if on_host else None)

    failed = guarded(tracker.failed)

    @unseen
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Unboxing is slow. A call from a group's Python method has the group and `Work` unboxed.
        caller = local.caller
        group, caller.group = caller.group, None
        with DisableTorchFunction():  # or reading a size would run the job's overrides
            issued = issue(group, args)
        try:
            result = proceed(keys & below, *args, **kwargs)
        except BaseException as error:
            if issued is not None:
                failed(issued, error)
            raise
        if issued is not None and group is not None:
            caller.launch = issued
        elif issued is not None:
            unbox_and_launch(issued, result)
        return result

    return kernel


def _flat(tensors: Any) -> list[Any]:
    if type(tensors) is not list:
        return [tensors]
    if tensors and type(tensors[0]) is list:
        return [tensor for inner in tensors for tensor in inner]
    return tensors
