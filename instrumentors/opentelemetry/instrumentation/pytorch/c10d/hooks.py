"""The hook tap: a pre-hook and a post-hook on each process group. torch 2.14+."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.c10d.calls import Tracker, kind_of
from opentelemetry.instrumentation.pytorch.c10d.groups import Groups, Known
from opentelemetry.instrumentation.pytorch.c10d.waits import Launch
from torch.distributed import distributed_c10d as c10d

from torch_otel.probe import (
    Call,
    Probe,
    guarded,
)

UNHOOKED_OPERATORS = ("monitored_barrier_",)
_HOOK_ID = 0x07E1_70C4


def available() -> bool:
    return hasattr(c10d.ProcessGroup, "register_pre_hook")


def install(probe: Probe, groups: Groups, tracker: Tracker) -> None:
    members = torch._C._distributed_c10d.HookOpName.__members__
    by_number = {int(member): kind_of(name) for name, member in members.items()}
    kinds = [by_number.get(n) for n in range(max(by_number) + 1)]  # hashing the enum is slow
    hooked: weakref.WeakSet[Any] = weakref.WeakSet()
    # By thread and group. An operation that raises as it is issued gets no post-hook.
    launching: dict[tuple[int, int], Launch] = {}
    local, patches = tracker.waits.local, probe.patches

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
            caller = get_ident(), key
            if caller in launching:
                tracker.failed(launching.pop(caller), None)
            inputs = args.input_tensors if kind.side != "outputs" else ()
            outputs = args.output_tensors if kind.name != "all_reduce" else ()
            peer = args.root if kind.has_peer else -1
            synchronous, from_python = not args.async_op, local.group is not None
            if launch := tracker.issue(
                known, kind, inputs, outputs, peer, synchronous, from_python
            ):
                launching[caller] = launch

        @guarded
        def after(args: Any) -> None:
            if launch := launching.pop((get_ident(), key), None):
                tracker.launched(launch, None if launch.issued.request.on_device else args.work)

        process_group.register_pre_hook(_HOOK_ID, before)
        process_group.register_post_hook(_HOOK_ID, after)
        hooked.add(process_group)

    @guarded
    def raised(error: BaseException | None) -> None:
        for caller in [caller for caller in list(launching) if caller[0] == get_ident()]:
            tracker.failed(launching.pop(caller), error)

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
    probe.observe(c10d, "_register_pg_in_world", registered)
    probe.observe(c10d.ProcessGroup, "_register_backend", registered)
    tracker.waits.on_error = raised
    probe.on_undo(unhook)
    probe.process.before_exit(guarded(unhook))  # C++ must not outlive the interpreter holding them
    probe.patches.applied.append("ProcessGroup hooks")
