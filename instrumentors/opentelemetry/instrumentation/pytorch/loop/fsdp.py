"""FSDP2: the root's forward pass, and which module a collective is for. Private: torch 2.8 to 2.16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from opentelemetry.instrumentation.pytorch import origins, roles
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses

from torch_otel.model import names
from torch_otel.probe import (
    Call,
    Probe,
)

_PACKAGE = "torch.distributed.fsdp._fully_shard"


def install(probe: Probe) -> None:
    passes = ForwardPasses(probe)
    seen: WeakSet[Any] = WeakSet()

    def communicate(call: Call) -> Iterator[None]:
        group = call.args[0]
        if group not in seen:
            seen.add(group)
            _declare_roles(group)
        name = group._module_fqn or type(group.modules[0]).__name__  # the root has no name
        return origins.within(origins.Scope("fsdp", (names.FSDP_MODULE, name)))

    def root_pre_forward(call: Call) -> None:
        if call.args[0]._state_ctx.iter_forward_root is None:
            passes.begin(call.args[0], call.args[2:])

    def end_forward(call: Call) -> None:
        passes.end(call.args[0])

    def patch_groups(module: Any) -> None:
        probe.observe(module.FSDPParamGroup, "unshard", communicate)
        probe.observe(module.FSDPParamGroup, "post_backward", communicate)

    def patch_state(module: Any) -> None:
        probe.observe(module.FSDPState, "_root_pre_forward", root_pre_forward)
        # Not `_post_forward`, which is bound into a module hook and so can't be patched late.
        probe.observe(module.FSDPState, "_register_pre_backward_hook", end_forward)

    probe.when_imported(f"{_PACKAGE}._fsdp_param_group", patch_groups)
    probe.when_imported(f"{_PACKAGE}._fsdp_state", patch_state)


def _declare_roles(parameters: Any) -> None:
    mesh = parameters.mesh_info
    for process_group in (
        getattr(mesh, "shard_process_group", None),
        getattr(mesh, "reduce_scatter_process_group", None),
        getattr(parameters.post_forward_mesh_info, "shard_process_group", None),
    ):
        roles.declare(process_group, "sharded_data", "fsdp")
    roles.declare(getattr(mesh, "replicate_process_group", None), "data", "fsdp")
