"""The roles that a DeviceMesh's names and `parallelize_module` give. Private: torch 2.8 to 2.16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opentelemetry.instrumentation.pytorch import roles
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from torch_otel.probe import Call, Probe, stored

_STYLE_WORDS = {"ExpertParallel": "expert", "ContextParallel": "context"}


def install(probe: Probe) -> None:
    def construct(call: Call) -> Iterator[None]:
        yield
        if call.error is None:
            _declare_names(call.args[0])

    def derive(call: Call) -> Iterator[None]:
        yield
        if call.error is None:
            _declare_names(call.result)

    def parallelize(call: Call) -> Iterator[None]:
        yield
        style = call.argument(2, "parallelize_plan")
        if call.error is not None or style is None or stored.is_a(style, dict):  # it recurses
            return
        mesh = call.argument(1, "device_mesh") or device_mesh._mesh_resources.get_current_mesh()
        if len(dimensions := _dimensions(mesh)) == 1:
            name, group = dimensions[0]
            roles.declare(group, _role_of_style(style, name), "parallelize_module")

    mesh_type = device_mesh.DeviceMesh
    probe.observe(mesh_type, "__init__", construct)
    # These two give a mesh its groups after its constructor has returned.
    probe.observe(mesh_type, "from_group", derive)
    if hasattr(mesh_type, "_unflatten"):  # not in 2.8
        probe.observe(mesh_type, "_unflatten", derive)
    probe.when_imported(
        "torch.distributed.tensor.parallel.api",
        lambda module: probe.observe(module, "parallelize_module", parallelize),
    )


def _dimensions(mesh: Any) -> list[tuple[str, Any]]:
    """Each dimension's name and group. A rank outside the mesh has none."""
    made = vars(mesh)
    groups = [each for each in made.get("_dim_group_names", ()) if each is not None]
    given = made.get("_mesh_dim_names") or made.get("mesh_dim_names") or [""] * len(groups)
    if len(given) != len(groups):
        return []
    registered = {name: group for group, name in c10d._world.pg_names.items()}
    return [(str(name), registered.get(group)) for name, group in zip(given, groups, strict=True)]


def _declare_names(mesh: Any) -> None:
    for name, group in _dimensions(mesh):
        if role := roles.of_dimension(name):
            roles.declare(group, role, roles.MESH)


def _role_of_style(style: object, dimension: str) -> str:
    """Expert and context parallelism are applied with `parallelize_module` too."""
    if (named := roles.of_dimension(dimension)) in _STYLE_WORDS.values():
        return str(named)
    kind = type(style).__name__
    return next((role for word, role in _STYLE_WORDS.items() if word in kind), "tensor")
