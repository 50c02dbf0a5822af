"""Turns one rank's trace from torch.profiler into rows of the step table, and a profile.

Each instant goes to the first of these that covers it: a kernel that computes, under the phase that
launched it; a kernel that communicates; and then whatever the host was in.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import ijson
import numpy as np

from torch_otel.model import names, profile_trace, step_table
from torch_otel.model.profile_trace import ANNOTATION, OPERATOR, Events, Trace
from torch_otel.report import arrays
from torch_otel.report.arrays import Array
from torch_otel.report.collected import intake
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Run, Totals

_STEP, _OPTIMIZER = re.compile(r"ProfilerStep#(\d{1,18})"), re.compile(r"Optimizer\.step#")
_DATA = re.compile(r"data_?load", re.IGNORECASE)

Spans = tuple[Array, Array]
"""Starts and ends, in order and apart from each other."""


class Cycle(NamedTuple):
    """One file's steps."""

    path: str
    rank: int
    world_size: int
    numbers: set[int]
    """The profiler's own, if it marked steps."""
    columns: dict[str, list[int]]
    summary: list[dict[str, Any]]


def read(file: BinaryIO, path: str, named_rank: int) -> Cycle:
    """Raises one of `errors.MALFORMED`. `named_rank` is for a trace that doesn't say."""
    start = file.tell()
    is_bare_list = file.read(64).lstrip()[:1] == b"["
    file.seek(start)
    world: dict[str, Any] = {}
    with contextlib.suppress(ijson.JSONError):  # reading its events will name the damage
        world = next(ijson.items(file, "distributedInfo"), {})
    number = intake.whole(world.get("rank", named_rank), "its rank")
    world_size = intake.whole(world.get("world_size", 1), "its world size")
    file.seek(start)
    try:
        trace = Trace(file, "item" if is_bare_list else "traceEvents.item")
    except ValueError as error:
        raise ValueError(f"it is cut short or damaged ({error})") from None
    if not any(
        (kind is OPERATOR and "::" in name) or kind == "kernel" for kind, name in trace.labels
    ):
        raise ValueError("it has no operator or kernel of torch's")
    marked = sorted(int(found[1]) for _, name in trace.labels if (found := _STEP.match(name)))
    columns = _rows(trace, _bounds(trace))
    numbers = set(marked[: len(columns["data"])])
    return Cycle(path, number, world_size, numbers, columns, list(trace.summary()))


def add(run: Run, cycles: list[Cycle]) -> None:
    """One rank's, in order."""
    path, number, world_size, *_ = cycles[-1]
    columns = {
        name: [v for each in cycles for v in each.columns[name]] for name in cycles[0].columns
    }
    columns["step"] = list(range(len(columns["data"])))
    seconds = sum(sum(columns[name]) for name in (*names.PHASES, "waiting")) / 1e6
    head = {"kind": "request", "id": 0, "first": 0, "steps": len(columns["step"]), "trace": path}
    profile = [{**head, "seconds": seconds}, *(entry for each in cycles for entry in each.summary)]
    run.world_size = max(run.world_size, world_size, number + 1)
    run.add_block(number, step_table.from_object({"format": names.FORMAT_VERSION, **columns}))
    rank = run.ranks[number]
    rank.observed["profile"], rank.totals = (0, profile), Totals(0, seconds, {})
    rank.exit = Span(names.RANK_EXIT, "", str(number), "", 0, 0, {}, None, [])
    parts = {
        "compute": names.PHASES[1:],
        "data": ["data"],
        "communication": ["waiting"],
        "setup": [],
    }
    rank.summary = {
        names.RUN_TIME + part: sum(sum(columns[name]) for name in each) / 1e6
        for part, each in parts.items()
    }


def _picked(trace: Trace, events: Events, wanted: Callable[[str, str], object]) -> Array:
    is_wanted = np.array([bool(wanted(*label)) for label in trace.labels], bool)
    return np.asarray(is_wanted[np.asarray(events.labels)])


def _on_host(trace: Trace, wanted: Callable[[str, str], object], column: str) -> Array:
    found = (
        np.asarray(getattr(e, column))[_picked(trace, e, wanted)] for e in trace.threads.values()
    )
    return np.concatenate([np.zeros(0), *found])


def _host_spans(trace: Trace, wanted: Callable[[str, str], object]) -> Spans:
    return _union(*(_on_host(trace, wanted, column) for column in ("starts", "ends")))


def _union(starts: Array, ends: Array) -> Spans:
    joined = arrays.runs(starts, ends, apart=0)
    return joined[:, 0], joined[:, 1]


def _bounds(trace: Trace) -> Array:
    """Of the profiler's steps, or else of the optimizer's, or else of the whole."""
    starts, ends = (
        _on_host(trace, lambda _, name: _STEP.match(name), c) for c in ("starts", "ends")
    )
    every = [e for e in (*trace.threads.values(), trace.device) if e.starts]
    if len(starts):
        starts, ends = np.sort(starts), np.sort(ends)
        # A profiler that is left after its last `step()` has begun one more, with nothing in it.
        is_empty = len(starts) > 1 and ends[-1] - starts[-1] < np.diff(starts).min() / 10
        return np.asarray(starts if is_empty else np.r_[starts, ends[-1]])
    updates = _host_spans(trace, lambda _, name: _OPTIMIZER.match(name))[1]
    last = updates if len(updates) else [max(max(e.ends) for e in every)]
    return np.asarray(np.r_[min(min(e.starts) for e in every), last])


def _rows(trace: Trace, bounds: Array) -> dict[str, list[int]]:
    is_communication = profile_trace.COMMUNICATION.search
    host = {
        "data": _host_spans(trace, lambda kind, name: kind is ANNOTATION and _DATA.search(name)),
        "optimizer": _host_spans(trace, lambda _, name: _OPTIMIZER.match(name)),
        "backward": _host_spans(
            trace, lambda k, n: k is OPERATOR and profile_trace.BACKWARD.match(n)
        ),
    }
    if trace.device.starts:
        layers = _device_layers(trace, host)
    else:  # the host waits where a call is in flight and it runs no operator
        working = _host_spans(
            trace, lambda kind, name: kind is OPERATOR and not is_communication(name)
        )
        in_flight = _host_spans(trace, lambda _, name: is_communication(name))
        layers = [*host.items(), ("forward", working), ("waiting", in_flight)]
    parts = {name: np.zeros(len(bounds) - 1) for name in (*names.PHASES, "waiting", "device_idle")}
    covered: Spans = np.zeros(0), np.zeros(0)
    before = np.zeros(len(bounds) - 1)
    for name, spans in (*layers, *host.items(), ("forward", (bounds[:1], bounds[-1:]))):
        covered = _union(*map(np.concatenate, zip(covered, spans, strict=True)))
        now = _within(covered, bounds)
        parts[name] += now - before
        before = now
        if name == "waiting" and trace.device.starts:
            parts["device_idle"] = np.diff(bounds) - now
    columns = {name: np.rint(part.clip(0)).astype(int).tolist() for name, part in parts.items()}
    return {"on_device": [int(bool(trace.device.starts))] * (len(bounds) - 1), **columns}


def _device_layers(trace: Trace, host: dict[str, Spans]) -> list[tuple[str, Spans]]:
    device = trace.device
    starts, ends, links = map(np.asarray, (device.starts, device.ends, device.links))
    ids, times = (_on_host(trace, lambda kind, _: kind == "launch", c) for c in ("links", "starts"))
    launched_at, order = starts, ids.argsort()
    if len(ids):
        found = order[ids[order].searchsorted(links).clip(0, len(ids) - 1)]
        launched_at = np.where(ids[found] == links, times[found], starts)
    communicates = _picked(trace, device, lambda _, n: profile_trace.COMMUNICATION.search(n))
    busy, (asked, given) = _union(starts, ends), host["data"]
    # A wait for data costs nothing while the device has work, and counts whole once that has run out.
    is_dry = ~_holds(busy, given)
    layers, left = [("data", (asked[is_dry], given[is_dry]))], ~communicates
    for name, spans in host.items():
        is_in = left & _holds(spans, launched_at)
        layers.append((name, _union(starts[is_in], ends[is_in])))
        left = left & ~is_in
    waiting = _union(starts[communicates], ends[communicates])
    return [*layers, ("forward", _union(starts[left], ends[left])), ("waiting", waiting)]


def _holds(spans: Spans, times: Array) -> Array:
    return np.asarray(spans[0].searchsorted(times, "right") > spans[1].searchsorted(times))


def _within(spans: Spans, bounds: Array) -> Array:
    """How much of each step they cover."""
    if not len(spans[0]):
        return np.zeros(len(bounds) - 1)
    lengths = spans[1] - spans[0]
    so_far = np.c_[lengths.cumsum() - lengths, lengths.cumsum()].ravel()
    return np.asarray(np.diff(np.interp(bounds, np.c_[spans].ravel(), so_far)))
