"""FSDP2: the root's forward pass, and which module a collective is for. Private: torch 2.8 to 2.16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.c10d.waits import device_wait
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses
from opentelemetry.instrumentation.pytorch.observing import Call, observe

from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model import names

_PACKAGE = "torch.distributed.fsdp._fully_shard"


def install(patches: Patches, runtime: Runtime) -> None:
    passes = ForwardPasses(runtime)

    def communicate(call: Call) -> Iterator[None]:
        group = call.args[0]
        name = group._module_fqn or type(group.modules[0]).__name__  # the root has no name
        return origins.within(origins.Scope("fsdp", (names.FSDP_MODULE, name)))

    def wait(call: Call) -> Iterator[None]:
        return device_wait(runtime.recorder)

    def root_pre_forward(call: Call) -> None:
        if call.args[0]._state_ctx.iter_forward_root is None:
            passes.begin(call.args[0])

    def end_forward(call: Call) -> None:
        passes.end(call.args[0])

    def patch_groups(module: Any) -> None:
        observe(patches, module.FSDPParamGroup, "unshard", communicate)
        observe(patches, module.FSDPParamGroup, "post_backward", communicate)
        observe(patches, module.FSDPParamGroup, "wait_for_unshard", wait)
        observe(patches, module.FSDPParamGroup, "finalize_backward", wait)

    def patch_state(module: Any) -> None:
        observe(patches, module.FSDPState, "_root_pre_forward", root_pre_forward)
        # Not `_post_forward`, which is bound into a module hook and so can't be patched late.
        observe(patches, module.FSDPState, "_register_pre_backward_hook", end_forward)

    patches.when_imported(f"{_PACKAGE}._fsdp_param_group", patch_groups)
    patches.when_imported(f"{_PACKAGE}._fsdp_state", patch_state)
