"""FSDP1: the root's forward pass, and which module a collective is for. Private: torch 2.8 to 2.16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry.instrumentation.pytorch import modules, origins, roles
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses

from torch_otel.model import names
from torch_otel.probe import Call, Probe

_PACKAGE = "torch.distributed.fsdp"
_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def install(probe: Probe) -> None:
    passes = ForwardPasses(probe)
    roots: WeakSet[Any] = WeakSet()
    module_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
    """By flat parameter's handle. FSDP1 keeps no name of its own, and the root has none."""

    def communicate(handle: Any) -> Iterator[None]:
        name = module_names.get(handle) or type(handle._fully_sharded_module).__name__
        return origins.within(origins.Scope("fsdp", (names.FSDP_MODULE, name)))

    def gather(call: Call) -> Iterator[None]:
        return communicate(call.args[0])

    def for_handle(call: Call) -> Iterator[None]:
        return communicate(call.argument(1, "handle"))

    def root_pre_forward(call: Call) -> None:
        root = call.args[0]
        if root._is_root is False:  # it is None until the root's first pass
            return
        if root not in roots:
            roots.add(root)
            for path, module in modules.named_modules(call.args[1]):
                if hasattr(type(module), "fsdp_modules") and module._handle is not None:
                    parts = [part for part in path.split(".") if part not in _WRAPPERS]
                    module_names[module._handle] = ".".join(parts)
                    _declare_roles(module)
        passes.begin(root, call.args[2:])

    def post_forward(call: Call) -> Iterator[None]:
        yield
        passes.end(call.args[0], call.error)

    def patch_runtime(module: Any) -> None:
        probe.observe(module, "_root_pre_forward", root_pre_forward)
        probe.observe(module, "_post_forward", post_forward)
        probe.observe(module, "_reduce_grad", for_handle)
        probe.observe(module, "_reduce_grad_no_shard", for_handle)
        probe.observe(module.FlatParamHandle, "unshard", gather)
        probe.observe(module.FlatParamHandle, "unshard_grad", gather)

    def patch_order_check(module: Any) -> None:
        probe.observe(module._ExecOrderData, "_check_order", for_handle)

    probe.when_imported(f"{_PACKAGE}._runtime_utils", patch_runtime)
    probe.when_imported(f"{_PACKAGE}._exec_order_utils", patch_order_check)


def _declare_roles(module: Any) -> None:
    role = "sharded_data" if module._handle.uses_sharded_strategy else "data"
    roles.declare(module.process_group, role, "fsdp")
    roles.declare(vars(module).get("_inter_node_pg"), "data", "fsdp")
