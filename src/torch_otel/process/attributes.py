"""Span attributes of records. Pure functions."""

from __future__ import annotations

from collections.abc import Sequence

from torch_otel.model import names, ranks
from torch_otel.model.records import (
    MOST_TEXT,
    Attributes,
    Collective,
    Group,
    Operation,
    Step,
    Timed,
)
from torch_otel.process.figures import Figures

_SCATTERING = ("all_gather", "gather", "reduce_scatter", "scatter", "all_to_all")


def of_record(record: Timed) -> Attributes:
    if isinstance(record, Collective):
        return of_collective(record)
    if isinstance(record, Operation):
        return dict(record.attributes)
    return {names.STEP_PHASE: record.name, names.STEP_TIMING: _timing(record)}


def of_collective(call: Collective) -> Attributes:
    group = call.group
    timing = call.timing if call.end else "launch"
    attributes: Attributes = {
        names.OPERATION: call.name,
        names.GROUP: group.name,
        names.GROUP_SIZE: len(group.ranks),
        names.BACKEND: group.backend,
        names.SEQUENCE: call.sequence,
        names.SIZE: call.size,
        names.TIMING: timing,
        names.ORIGIN: call.origin,
    }
    if call.dtype is not None:
        attributes[names.DTYPE] = str(call.dtype).removeprefix("torch.")
    if call.sparse:
        attributes[names.SPARSE] = True
    if group.mesh_dimension:
        attributes[names.MESH_DIMENSION] = group.mesh_dimension
    if call.peer is not None:
        attributes[names.PEER if call.name in ("send", "recv") else names.ROOT] = call.peer
    if call.detail:
        attributes[call.detail[0]] = call.detail[1]
    start, end = call.bounds()
    if call.failure:
        attributes[names.GROUP_RANKS] = members(group)
    elif timing != "launch" and call.size and end > start:
        factor = bus_factor(call.name, len(group.ranks))
        attributes[names.BUS_BANDWIDTH] = call.size / (end - start) * factor
    return attributes


def bus_factor(operation: str, group_size: int) -> float:
    share = (group_size - 1) / group_size
    return 2 * share if operation == "all_reduce" else share if operation in _SCATTERING else 1.0


def members(group: Group) -> str:
    """Empty if the list is too irregular to fit."""
    text = ranks.pack(group.ranks)
    return text if len(text) <= MOST_TEXT else ""


def of_step(step: Step, figures: Figures) -> Attributes:
    optional = {
        names.STEP_GAP: figures.gap,
        names.STEP_COMMUNICATION: figures.communication,
        names.STEP_EXPOSED: figures.exposed,
        names.STEP_JOINED: step.joined or None,
    }
    return {
        **step.attributes,
        **{name: value for name, value in optional.items() if value is not None},
        **of_items(names.STEP_ITEMS, names.STEP_THROUGHPUT, figures.items, figures.duration),
        names.STEP_GC: figures.gc,
        names.STEP_MODE: step.mode,
        names.STEP_TIMING: _timing(step),
    }


def of_items(count: str, rate: str, items: dict[str, float], seconds: float) -> Attributes:
    attributes = {count + unit: number for unit, number in items.items()}
    if seconds > 0:
        attributes.update({rate + unit: number / seconds for unit, number in items.items()})
    return attributes


def of_history(rows: Sequence[tuple[int, Figures]]) -> Attributes:
    """Untraced steps as columns, so that a report sees every step and not one in a hundred."""
    table = [
        (figures.duration, figures.gap or 0.0, figures.exposed or 0.0, *figures.own.values())
        for _, figures in rows
        if figures.own
    ]
    if not table:
        return {}
    steps, *times = (names.HISTORY + column for column in names.HISTORY_COLUMNS)
    columns = ([round(seconds, 5) for seconds in column] for column in zip(*table, strict=True))
    return {steps: [number for number, _ in rows], **dict(zip(times, columns, strict=True))}


def _timing(record: Timed) -> str:
    return "device" if record.device_span else "host"
