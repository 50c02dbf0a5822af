"""Process groups: their creation, what we know of each, and agreeing on the attempt id."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from opentelemetry.instrumentation.pytorch import launchers, roles
from opentelemetry.instrumentation.pytorch.c10d import flight_recorder, futures
from torch.distributed import distributed_c10d as c10d

from torch_otel.model import names, ranks
from torch_otel.model.limits import MOST_TEXT
from torch_otel.model.records import Attributes, Group
from torch_otel.probe import (
    Call,
    Probe,
    guarded,
    warn_once,
)

if TYPE_CHECKING:
    from torch_otel.probe import Sequences

_DEVICE_BACKENDS = ("nccl", "xccl", "hccl", "ucc")


@dataclass(frozen=True, slots=True)
class Known:
    """What the taps need to know of a group. It doesn't keep the group alive."""

    sequences: Sequences
    on_streams: bool
    """Whether device tensors go to a backend that runs a synchronous call on the caller's stream."""
    on_host: bool
    future_is_a_wait: bool = False


class Groups:
    """Describes each process group at its first use, on whichever thread that is."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._known: dict[int, Known] = {}
        self._mesh_dimensions: dict[str, str] = {}
        self._claims: dict[int, dict[tuple[str, str], None]] = {}
        """By group: each role that was declared for it, with its source, oldest first."""
        self._worlds = 0
        self._unnamed = 0
        probe.process.after_fork(self._known.clear)
        probe.process.after_fork(self._claims.clear)

    def of(self, process_group: Any) -> Known:
        known = self._known.get(id(process_group))
        if known is None:
            known = self._known[id(process_group)] = self._describe(process_group)
            weakref.finalize(process_group, self._forget, id(process_group)).atexit = False
            group = known.sequences.group
            if group.mesh_dimension:
                name, source = group.mesh_dimension, roles.MESH
            else:  # Megatron describes a group for each dimension, used or not
                name, source = process_group.group_desc * (len(group.ranks) > 1), roles.DESCRIPTION
            if role := roles.of_dimension(name):
                self.claim(process_group, role, source)
        return known

    @guarded
    def claim(self, process_group: Any, role: str, source: str) -> None:
        if (role, source) in self._claims.get(id(process_group), ()):
            return
        if not isinstance(process_group, c10d.ProcessGroup):  # this rank is not a member
            return
        sequences = self.of(process_group).sequences
        claims = self._claims.setdefault(id(process_group), {})
        claims[role, source] = None
        settled, settled_by = roles.settle(claims)
        sequences.group = replace(sequences.group, role=settled, role_source=settled_by)
        self._probe.communication.role_changed(sequences.group)

    @guarded
    def _forget(self, key: int) -> None:
        self._claims.pop(key, None)
        if known := self._known.pop(key, None):
            self._probe.communication.group_gone(known.sequences.group)

    def name(self, process_group: Any) -> str:
        """Torch counts from 0 again in a new world, and we must not."""
        name = str(process_group.group_name)
        return name if self._worlds <= 1 else f"{name}#{self._worlds}"

    def name_mesh_dimension(self, group_name: str, dimension: str) -> None:
        self._mesh_dimensions.setdefault(group_name, dimension)
        for sequences in [known.sequences for known in list(self._known.values())]:
            if sequences.group.label == group_name:
                sequences.group = replace(
                    sequences.group, label=dimension, mesh_dimension=dimension
                )

    @guarded
    def join(self) -> None:
        """Learn the rank from the default group, and agree on the attempt id through its store."""
        process, world = self._probe.process, c10d.GroupMember.WORLD
        self._worlds += 1
        self._mesh_dimensions.clear()
        backend = str(c10d.get_backend(world))
        try:
            process.joined(world.rank(), world.size(), c10d._get_default_store)
        except RuntimeError:
            if backend != "fake":
                warn_once("the rendezvous store can't be used, so each rank has its own traces")
        process.add_facts({names.BACKEND: backend, **_backend_version(backend)})
        launchers.leave_note(self._probe)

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
        on_streams = any(each in configuration for each in _DEVICE_BACKENDS)
        device_backend = _device_backend(process_group) if on_streams else None
        if on_streams:
            backlog = flight_recorder.backlog_reader(process_group.group_name, device_backend)
            group = replace(group, backlog=backlog, device_timeout=_timeout(device_backend))
        sequences = self._probe.communication.new_group(group)
        on_host = not on_streams or "cpu:" in configuration
        return Known(sequences, on_streams, on_host, futures.make_streams_wait(device_backend))


def install(probe: Probe, groups: Groups) -> None:
    def init(call: Call) -> Iterator[None]:
        process, timeout = probe.process, call.argument(2, "timeout")
        if not c10d.is_initialized():
            rank, size = call.argument(4, "rank", -1), call.argument(3, "world_size", -1)
            process.begin_joining(
                _first_given(rank, os.environ.get("RANK"), process.identity.rank),
                _first_given(size, os.environ.get("WORLD_SIZE"), process.identity.world_size),
            )
            launchers.leave_note(probe)
        asked = _asked(range(process.identity.world_size), call.argument(0, "backend"), timeout)
        with probe.operation(call, names.INIT_PROCESS_GROUP, asked) as operation:
            yield
            if call.error is None:
                groups.join()
                operation.attributes.update(created(c10d.GroupMember.WORLD, timeout))
                process.announce()

    def create(call: Call, members: Any, backend: Any, timeout: Any) -> Iterator[None]:
        asked = {**_asked(members, backend, timeout), **probe.call_site()}
        if dimension := _mesh_dimension(call.kwargs.get("group_desc")):
            asked[names.MESH_DIMENSION] = dimension
        if call.kwargs.get("use_local_synchronization"):  # so only its members need make it
            asked[names.GROUP_IS_LOCAL] = True
        with probe.operation(call, names.NEW_GROUP, asked) as operation:
            yield
            if isinstance(call.result, c10d.ProcessGroup):  # not on a rank outside the group
                operation.attributes.update(created(call.result, timeout))

    def new_group(call: Call) -> Iterator[None]:
        members = call.argument(0, "ranks")
        if members is None:
            members = range(probe.process.identity.world_size)
        return create(call, members, call.argument(2, "backend"), call.argument(1, "timeout"))

    def split_group(call: Call) -> Iterator[None]:
        return create(call, None, None, call.argument(2, "timeout"))

    def created(process_group: Any, timeout: Any) -> Attributes:
        group = groups.of(process_group).sequences.group
        timeout = timeout or c10d._get_default_timeout(c10d.get_backend(process_group))
        return {names.GROUP: group.name, **_asked(group.ranks, group.backend, timeout)}

    def destroy(call: Call) -> Iterator[None]:
        yield
        if not c10d.is_initialized():
            probe.process.left_world()

    def mesh(call: Call) -> Iterator[None]:
        yield
        made = vars(call.args[0])
        dimensions = made.get("_mesh_dim_names") or made.get("mesh_dim_names") or ()
        for group_name, dimension in zip(
            made.get("_dim_group_names", ()), dimensions, strict=False
        ):
            groups.name_mesh_dimension(group_name, dimension)

    probe.observe(c10d, "init_process_group", init)
    probe.observe(c10d, "new_group", new_group)
    probe.observe(c10d, "split_group", split_group)
    probe.observe(c10d, "destroy_process_group", destroy)
    probe.observe(torch.distributed.device_mesh.DeviceMesh, "__init__", mesh)
    roles.Listener.hear = groups.claim
    probe.on_undo(lambda: setattr(roles.Listener, "hear", None))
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
        if type(members) in (list, tuple, range):
            attributes[names.GROUP_SIZE] = len(members)
            attributes[names.GROUP_RANKS] = ranks.pack(members)[:MOST_TEXT]
    return attributes


def _device_backend(process_group: Any) -> Any:
    """Private, as is the timeout below: torch 2.8 to 2.16."""
    device = next((each for each in process_group._device_types if each.type != "cpu"), None)
    return process_group._get_backend(device) if device else None


def _timeout(backend: Any) -> float | None:
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    return None if timeout is None else float(timeout.total_seconds())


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
