"""The dispatcher tap: a kernel over each `c10d` operator. It works on every supported torch."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.pytorch.c10d import kernels
from opentelemetry.instrumentation.pytorch.c10d.calls import Kind, Tracker, kind_of
from opentelemetry.instrumentation.pytorch.c10d.groups import Groups, Known
from opentelemetry.instrumentation.pytorch.observing import skip_frame
from torch.distributed import ProcessGroup, Work

from torch_otel.guard import guarded
from torch_otel.patches import Function, Patches
from torch_otel.records import Collective

_ABSENT = 1000
"""The position of an argument that an operator lacks."""


def install(
    patches: Patches, groups: Groups, tracker: Tracker, only: Collection[str] | None = None
) -> None:
    for name, operator in kernels.operators("c10d"):
        if (kind := kind_of(name)) and (only is None or name in only):
            kernels.register(patches, "c10d", name, _kernel(operator, kind, groups, tracker))


def _kernel(operator: Any, kind: Kind, groups: Groups, tracker: Tracker) -> Function:
    proceed, below = operator._handle.redispatch_boxed, kernels.BELOW
    arguments = [argument.name for argument in operator._schema.arguments]

    def position(*stems: str) -> int:
        return next((i for i, name in enumerate(arguments) if name.startswith(stems)), _ABSENT)

    group_at, async_at = position("process_group"), position("async_op")
    peer_at = position("root_rank", "dst", "src")
    inputs_at = _ABSENT if kind.name == "recv" else position("input", "tensors")
    outputs_at = position("tensors") if kind.name == "recv" else position("output")
    returns_work = bool(operator._schema.returns)

    def is_synchronous(args: tuple[Any, ...]) -> bool:
        # Trailing arguments that have their default, here True, are left off.
        return not returns_work or (async_at < len(args) and not args[async_at])

    @guarded
    def issue(args: tuple[Any, ...]) -> Collective | None:
        inputs = _flat(args[inputs_at]) if inputs_at != _ABSENT else ()
        outputs = _flat(args[outputs_at]) if outputs_at != _ABSENT else ()
        if (tensors := inputs or outputs) and tensors[0].is_meta:
            return None
        known = groups.of(ProcessGroup.unbox(args[group_at]))
        peer = args[peer_at] if peer_at != _ABSENT else -1
        if not returns_work:
            known = Known(
                known.group, on_device=False, on_host=True
            )  # a monitored barrier is Gloo's
        return tracker.issue(known, kind, inputs, outputs, peer, is_synchronous(args))

    @guarded
    def launched(call: Collective, args: tuple[Any, ...], result: Any) -> None:
        boxed = result[-1] if type(result) is tuple else result
        tracker.launched(call, None if boxed is None else Work.unbox(boxed), is_synchronous(args))

    failed = guarded(tracker.failed)

    @skip_frame
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = issue(args)
        try:
            result = proceed(keys & below, *args, **kwargs)
        except BaseException as error:
            if call is not None:
                failed(call, error)
            raise
        if call is not None:
            launched(call, args, result)
        return result

    return kernel


def _flat(tensors: Any) -> list[Any]:
    if type(tensors) is not list:
        return [tensors]
    if tensors and type(tensors[0]) is list:
        return [tensor for inner in tensors for tensor in inner]
    return tensors
