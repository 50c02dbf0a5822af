"""Process groups: their creation, what we know of each, and agreeing on the attempt id."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import launchers
from opentelemetry.instrumentation.pytorch.c10d import flight_recorder
from opentelemetry.instrumentation.pytorch.observing import Call, observe, operation
from torch.distributed import distributed_c10d as c10d

from torch_otel.capture.guard import guarded, warn_once
from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model import names, ranks
from torch_otel.model.identity import take_seat
from torch_otel.model.records import MOST_TEXT, Attributes, Group, Operation

_DEVICE_BACKENDS = ("nccl", "xccl", "hccl", "ucc")


@dataclass(slots=True)
class Known:
    group: Group
    on_device: bool
    """Whether accelerator tensors go to a backend whose work the host doesn't wait for."""
    on_host: bool


class Groups:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._known: dict[int, Known] = {}
        self._mesh_dimensions: dict[str, str] = {}
        self._worlds = 0
        self._unnamed = 0
        runtime.after_fork.append(self._known.clear)

    def of(self, process_group: Any) -> Known:
        known = self._known.get(id(process_group))
        if known is None:
            known = self._known[id(process_group)] = self._describe(process_group)
            weakref.finalize(process_group, self._known.pop, id(process_group), None).atexit = False
            self._runtime.recorder.groups.add(known.group)
        return known

    def name(self, process_group: Any) -> str:
        """Torch counts from 0 again in a new world, and we must not."""
        name = str(process_group.group_name)
        return name if self._worlds <= 1 else f"{name}#{self._worlds}"

    def name_mesh_dimension(self, group_name: str, dimension: str) -> None:
        self._mesh_dimensions.setdefault(group_name, dimension)
        for known in list(self._known.values()):
            if known.group.label == group_name:
                known.group.label = known.group.mesh_dimension = dimension

    @guarded
    def join(self) -> None:
        """Learn the rank from the default group, and agree on the attempt id through its store."""
        recorder, world = self._runtime.recorder, c10d.GroupMember.WORLD
        identity, recorder.joining = recorder.identity, False
        self._worlds += 1
        self._mesh_dimensions.clear()
        identity.rank, identity.world_size = world.rank(), world.size()
        take_seat(world.size() > 1)
        backend = str(c10d.get_backend(world))
        recorder.facts.update({names.BACKEND: backend, **_backend_version(backend)})
        if not identity.agreed:
            try:
                identity.agree(c10d._get_default_store())
            except RuntimeError:
                if backend != "fake":
                    warn_once("the rendezvous store can't be used, so each rank has its own traces")
        launchers.leave_note(identity)

    def _describe(self, process_group: Any) -> Known:
        if not self._worlds and c10d.is_initialized():
            self.join()  # the group was made where we couldn't see it
        members = c10d._world.pg_group_ranks.get(process_group)  # torch 2.8 to 2.16
        whole = members is None or process_group is c10d.GroupMember.WORLD
        listed = range(process_group.size()) if whole else tuple(sorted(members, key=members.get))
        if members is None:  # made without torch's registry, as inference engines do
            self._unnamed += 1
            name = label = f"unregistered{self._unnamed}"
            backend = configuration = str(process_group._get_backend_name())
        else:
            name, label = self.name(process_group), str(process_group.group_name)
            backend = str(c10d.get_backend(process_group))
            configuration = str(c10d.get_backend_config(process_group))
        dimension = self._mesh_dimensions.get(label) or _mesh_dimension(process_group.group_desc)
        backend = configuration if backend == "undefined" else backend
        group = Group(name, dimension or label, listed, backend, dimension)
        on_device = any(each in configuration for each in _DEVICE_BACKENDS)
        if on_device:
            group.backlog = flight_recorder.backlog_reader(process_group)
        return Known(group, on_device, on_host=not on_device or "cpu:" in configuration)


def install(patches: Patches, runtime: Runtime, groups: Groups) -> None:
    def init(call: Call) -> Iterator[None]:
        recorder, identity = runtime.recorder, runtime.recorder.identity
        if not c10d.is_initialized():
            recorder.joining = not identity.agreed
            rank, size = call.argument(4, "rank", -1), call.argument(3, "world_size", -1)
            identity.rank = _first_given(rank, os.environ.get("RANK"), identity.rank)
            identity.world_size = _first_given(
                size, os.environ.get("WORLD_SIZE"), identity.world_size
            )
            launchers.leave_note(identity)

        def describe(record: Operation) -> None:
            if call.error is None:
                groups.join()
                record.attributes.update(
                    created(c10d.GroupMember.WORLD, call.argument(2, "timeout"))
                )
                recorder.on_run_known()

        asked = _asked(
            range(identity.world_size), call.argument(0, "backend"), call.argument(2, "timeout")
        )
        return operation(recorder, call, names.INIT_PROCESS_GROUP, asked, describe)

    def create(call: Call, members: Any, backend: Any, timeout: Any) -> Iterator[None]:
        def describe(record: Operation) -> None:
            if isinstance(call.result, c10d.ProcessGroup):  # not on a rank outside the group
                record.attributes.update(created(call.result, timeout))

        asked = _asked(members, backend, timeout)
        if dimension := _mesh_dimension(call.kwargs.get("group_desc")):
            asked[names.MESH_DIMENSION] = dimension
        return operation(runtime.recorder, call, names.NEW_GROUP, asked, describe)

    def new_group(call: Call) -> Iterator[None]:
        members = call.argument(0, "ranks")
        if members is None:
            members = range(runtime.recorder.identity.world_size)
        return create(call, members, call.argument(2, "backend"), call.argument(1, "timeout"))

    def split_group(call: Call) -> Iterator[None]:
        return create(call, None, None, call.argument(2, "timeout"))

    def created(process_group: Any, timeout: Any) -> Attributes:
        group = groups.of(process_group).group
        timeout = timeout or c10d._get_default_timeout(c10d.get_backend(process_group))
        return {names.GROUP: group.name, **_asked(group.ranks, group.backend, timeout)}

    def destroy(call: Call) -> Iterator[None]:
        yield
        if not c10d.is_initialized():
            runtime.recorder.left_world_at = perf_counter()
            take_seat(False)

    def mesh(call: Call) -> Iterator[None]:
        yield
        made = vars(call.args[0])
        dimensions = made.get("_mesh_dim_names") or made.get("mesh_dim_names") or ()
        for group_name, dimension in zip(
            made.get("_dim_group_names", ()), dimensions, strict=False
        ):
            groups.name_mesh_dimension(group_name, dimension)

    observe(patches, c10d, "init_process_group", init)
    observe(patches, c10d, "new_group", new_group)
    observe(patches, c10d, "split_group", split_group)
    observe(patches, c10d, "destroy_process_group", destroy)
    observe(patches, torch.distributed.device_mesh.DeviceMesh, "__init__", mesh)
    if c10d.is_initialized():
        groups.join()


def _asked(members: Any, backend: Any, timeout: Any) -> Attributes:
    attributes: Attributes = {}
    # Bad arguments are torch's to reject, and an iterator is not ours to use up.
    with contextlib.suppress(TypeError, AttributeError):
        if backend is not None:
            attributes[names.BACKEND] = str(backend)
        if timeout is not None:
            attributes[names.TIMEOUT] = timeout.total_seconds()
        if isinstance(members, list | tuple | range):
            attributes[names.GROUP_SIZE] = len(members)
            attributes[names.GROUP_RANKS] = ranks.pack(members)[:MOST_TEXT]
    return attributes


def _first_given(*candidates: object) -> int:
    return next(int(str(value)) for value in candidates if str(value).isdecimal())


def _mesh_dimension(description: str | None) -> str | None:
    if description and description.startswith("mesh_") and description != "mesh_default":
        return description.removeprefix("mesh_")
    return None


def _backend_version(backend: str) -> Attributes:
    """Gloo is built into torch and has no version of its own."""
    if "nccl" in backend and c10d.is_nccl_available():
        return {names.BACKEND_VERSION: ".".join(map(str, torch.cuda.nccl.version()))}
    return {names.BACKEND_VERSION: str(torch.__version__)}
