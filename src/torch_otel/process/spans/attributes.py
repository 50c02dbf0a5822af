"""Span attributes of work and of steps. Pure functions."""

from __future__ import annotations

from torch_otel.model import names, ranks
from torch_otel.model.limits import MOST_TEXT
from torch_otel.model.records import Attributes, Group, Thread
from torch_otel.process.steps.measuring import Figures
from torch_otel.process.steps.timeline import ClosedStep
from torch_otel.process.work import Collective, Work

_SCATTERING = ("all_gather", "gather", "reduce_scatter", "scatter", "all_to_all")


def of_work(work: Work, driver: Thread | None) -> Attributes:
    if isinstance(work, Collective):
        attributes = of_collective(work)
    elif work.kind == "operation":
        attributes = dict(work.attributes or {})
    else:
        attributes = {names.STEP_TIMING: "device" if work.device_span else "host"}
        if work.kind == "phase":
            attributes[names.STEP_PHASE] = work.name
            attributes.update(work.attributes or {})
    if driver is not None and work.thread is not driver:
        attributes.update({names.THREAD_ID: work.thread.id, names.THREAD_NAME: work.thread.name})
    return attributes


def of_collective(call: Collective) -> Attributes:
    group, request = call.group, call.request
    attributes: Attributes = {
        names.OPERATION: call.name,
        names.GROUP: group.name,
        names.GROUP_SIZE: len(group.ranks),
        names.BACKEND: group.backend,
        names.SEQUENCE: call.sequence,
        names.SIZE: request.size,
        names.TIMING: call.timing if call.is_timed else "launch",
        names.ORIGIN: request.origin,
    }
    if request.dtype is not None:
        attributes[names.DTYPE] = str(request.dtype).removeprefix("torch.")
    if request.sparse:
        attributes[names.SPARSE] = True
    if group.mesh_dimension:
        attributes[names.MESH_DIMENSION] = group.mesh_dimension
    if group.role:
        attributes[names.ROLE] = group.role
    if call.peer is not None:
        attributes[names.PEER if call.is_transfer else names.ROOT] = call.peer
    if request.detail:
        attributes[request.detail[0]] = request.detail[1]
    start, end = call.bounds()
    if call.failure:
        attributes[names.GROUP_RANKS] = members(group)
    elif call.is_timed and request.size and end > start:
        factor = bus_factor(call.name, len(group.ranks))
        attributes[names.BUS_BANDWIDTH] = request.size / (end - start) * factor
    return attributes


def bus_factor(operation: str, group_size: int) -> float:
    share = (group_size - 1) / group_size
    return 2 * share if operation == "all_reduce" else share if operation in _SCATTERING else 1.0


def members(group: Group) -> str:
    """Empty if the list is too irregular to fit."""
    text = ranks.pack(group.ranks)
    return text if len(text) <= MOST_TEXT else ""


def of_step(step: ClosedStep, figures: Figures) -> Attributes:
    optional = {
        names.STEP_GAP: figures.gap,
        names.STEP_COMMUNICATION: figures.communication,
        names.STEP_EXPOSED: figures.exposed,
        names.STEP_JOINED: step.first.joined or None,
        names.STEP_DEVICE_IDLE: figures.device_idle,
        names.STEP_UNMEASURED: figures.unmeasured,
    }
    return {
        **step.attributes,
        **{name: value for name, value in optional.items() if value is not None},
        **of_items(names.STEP_ITEMS, names.STEP_THROUGHPUT, figures.items, figures.duration),
        names.STEP_GC: figures.gc,
        names.STEP_MODE: step.first.mode,
        names.STEP_TIMING: "device" if figures.on_device else "host",
    }


def of_items(count: str, rate: str, items: dict[str, float], seconds: float) -> Attributes:
    attributes = {count + unit: number for unit, number in items.items()}
    if seconds > 0:
        attributes.update({rate + unit: number / seconds for unit, number in items.items()})
    return attributes
