"""The hook tap: a pre-hook and a post-hook on each process group. torch 2.14+."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.c10d.calls import Tracker, kind_of
from opentelemetry.instrumentation.pytorch.c10d.groups import Groups, Known
from opentelemetry.instrumentation.pytorch.observing import Call, observe
from torch.distributed import distributed_c10d as c10d

from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model.records import Collective

UNHOOKED_OPERATORS = ("monitored_barrier_",)
_HOOK_ID = 0x07E1_70C4


def available() -> bool:
    return hasattr(c10d.ProcessGroup, "register_pre_hook")


def install(patches: Patches, runtime: Runtime, groups: Groups, tracker: Tracker) -> None:
    members = torch._C._distributed_c10d.HookOpName.__members__
    by_number = {int(member): kind_of(name) for name, member in members.items()}
    kinds = [by_number.get(n) for n in range(max(by_number) + 1)]  # hashing the enum is slow
    hooked: weakref.WeakSet[Any] = weakref.WeakSet()
    # By thread and group. An operation that raises as it is issued gets no post-hook.
    launching: dict[tuple[int, int], tuple[Collective, bool]] = {}

    def hook(process_group: Any) -> None:
        if process_group in hooked:
            return
        reference, key = weakref.ref(process_group), id(process_group)
        known: Known | None = None

        @guarded
        def before(args: Any) -> None:
            nonlocal known
            kind = kinds[args.name]
            if kind is None or not patches.active:
                return
            if known is None:  # not at creation, when torch doesn't have its ranks yet
                known = groups.of(reference())
            seat = get_ident(), key
            if seat in launching:
                tracker.failed(launching.pop(seat)[0], None)
            synchronous = not args.async_op
            inputs = args.input_tensors if kind.side != "outputs" else ()
            outputs = args.output_tensors if kind.name != "all_reduce" else ()
            peer = args.root if kind.has_peer else -1
            launching[seat] = (
                tracker.issue(known, kind, inputs, outputs, peer, synchronous),
                synchronous,
            )

        @guarded
        def after(args: Any) -> None:
            if issued := launching.pop((get_ident(), key), None):
                tracker.launched(issued[0], args.work, issued[1])

        process_group.register_pre_hook(_HOOK_ID, before)
        process_group.register_post_hook(_HOOK_ID, after)
        hooked.add(process_group)

    @guarded
    def raised(error: BaseException | None) -> None:
        for seat in [seat for seat in list(launching) if seat[0] == get_ident()]:
            tracker.failed(launching.pop(seat)[0], error)

    def unhook() -> None:
        raised(None)
        for process_group in list(hooked):
            process_group.unregister_pre_hook(_HOOK_ID)
            process_group.unregister_post_hook(_HOOK_ID)
        hooked.clear()

    def registered(call: Call) -> Iterator[None]:
        yield
        if isinstance(process_group := call.argument(0, "pg"), c10d.ProcessGroup):
            hook(process_group)

    for existing in list(c10d._world.pg_map):
        if isinstance(existing, c10d.ProcessGroup):
            hook(existing)
    # Private: torch 2.14 to 2.16. The second finds groups that are made outside torch's registry.
    observe(patches, c10d, "_register_pg_in_world", registered)
    observe(patches, c10d.ProcessGroup, "_register_backend", registered)
    tracker.waits.on_error = raised
    patches.on_undo(unhook)
    runtime.before_exit.append(guarded(unhook))  # C++ must not outlive the interpreter holding them
    patches.applied.append("ProcessGroup hooks")
