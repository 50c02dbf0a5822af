"""The hook tap: a pre-hook and a post-hook on each process group. torch 2.14+."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.c10d.calls import Tracker
from opentelemetry.instrumentation.pytorch.c10d.groups import Groups, Known
from opentelemetry.instrumentation.pytorch.c10d.kinds import kind_of
from opentelemetry.instrumentation.pytorch.c10d.waits import Launch
from opentelemetry.instrumentation.pytorch.dynamo import skip_frame
from torch._C import DisableTorchFunction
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
    # Calls from C++, by thread and group. One that raises as it is issued gets no post-hook.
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
            caller = local.caller
            from_python, caller.group = caller.group is not None, None
            kind = caller.kind if from_python else kinds[args.name]  # which takes 1.5 µs to read
            if kind is None or not patches.active:
                return
            if known is None:  # not at creation, when torch doesn't have its ranks yet
                known = groups.of(reference())
            if launching and (lost := launching.pop((get_ident(), key), None)):
                tracker.failed(lost, None)
            inputs = args.input_tensors if kind.side != "outputs" else ()
            outputs = args.output_tensors if kind.name != "all_reduce" else ()
            peer = args.root if kind.has_peer else -1
            with DisableTorchFunction():  # or reading a size would run the job's overrides
                launch = tracker.issue(
                    known, kind, inputs, outputs, peer, not args.async_op, from_python
                )
            if from_python:
                caller.launch = launch
            else:
                launching[get_ident(), key] = launch

        @guarded
        def launched(args: Any) -> None:
            if launch := launching.pop((get_ident(), key), None):
                tracker.launched(launch, None if launch.on_device else args.work)

        @skip_frame
        def after(args: Any) -> None:
            if launching:
                launched(args)

        process_group.register_pre_hook(_HOOK_ID, before)
        process_group.register_post_hook(_HOOK_ID, after)
        hooked.add(process_group)

    @guarded
    def give_up() -> None:
        for caller in [caller for caller in list(launching) if caller[0] == get_ident()]:
            tracker.failed(launching.pop(caller), None)

    def unhook() -> None:
        give_up()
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
    probe.on_undo(unhook)
    probe.process.before_exit(guarded(unhook))  # C++ must not outlive the interpreter holding them
    probe.patches.applied.append("ProcessGroup hooks")
