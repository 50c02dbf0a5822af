"""The traced steps in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_otel.model import names
from torch_otel.model.outline import Request
from torch_otel.report.collected.otlp import Span
from torch_otel.report.facts import Analysis, clocks
from torch_otel.report.facts.replay.graph import Compute, call_key

Event = dict[str, Any]
_CRITICAL, _OWN, _GROUP, _SIDE = range(4)
"""The order of a rank's tracks."""
_SHORTEST_NS = 1000
"""A flow needs a slice with some length to attach to."""
_SAME_FOR_ALL = (names.RUN_ID, names.ATTEMPT_ID, names.RANK)


@dataclass(slots=True)
class Slice:
    """Times are nanoseconds on its rank's clock."""

    rank: int
    track: tuple[int, str]
    name: str
    category: str
    start: int
    end: int
    arguments: dict[str, Any]
    row: int = 0
    """Slices on one row must nest, so a track whose slices overlap has several."""


def events(analysis: Analysis) -> Iterator[Event]:
    """The run must have been loaded with `every_span`."""
    run, slices, calls = analysis.run, list[Slice](), defaultdict[Hashable, list[Slice]](list)
    for spans in (run.kept or {}).values():
        for span in spans:
            slices.append(made := _slice(analysis, span))
            if made.category == "collective":
                calls[_call(span, len(slices))].append(made)
    slices += _critical_path(analysis)
    host_of = {number: rank.host for number, rank in run.ranks.items()}
    offsets = clocks.offsets(
        {host_of[each.rank]: each.end for each in members}
        for members in calls.values()
        if all(
            each.name not in names.TRANSFERS and each.arguments.get(names.TIMING) != "launch"
            for each in members
        )
    )
    ahead = {rank: offsets.get(host, 0) for rank, host in host_of.items()}
    zero = min((each.start - ahead[each.rank] for each in slices), default=0)
    threads = _lay_out(slices)
    yield from _names(analysis, threads)

    def at(each: Slice) -> Event:
        thread = threads[each.rank, each.track, each.row]
        return {"pid": each.rank, "tid": thread, "ts": (each.start - ahead[each.rank] - zero) / 1e3}

    for each in slices:
        length = (each.end - each.start) / 1e3
        yield {
            "ph": "X",
            "name": each.name,
            "cat": each.category,
            **at(each),
            "dur": length,
            "args": each.arguments,
        }
    for number, members in enumerate((each for each in calls.values() if len(each) > 1), 1):
        places = sorted(map(at, members), key=lambda place: place["ts"])
        name = "transfer" if members[0].name in names.TRANSFERS else members[0].name
        for kind, place in zip(f"s{'t' * (len(places) - 2)}f", places, strict=True):
            yield {"ph": kind, "id": number, "name": name, "cat": "collective", "bp": "e", **place}


def _slice(analysis: Analysis, span: Span) -> Slice:
    found, rank = span.attributes, span.attributes[names.RANK]
    step = analysis.step_number(rank, found[names.STEP_NUMBER])
    arguments = {key: value for key, value in found.items() if key not in _SAME_FOR_ALL}
    arguments |= {} if span.error is None else {"error": span.error}
    on_device = found.get(names.STEP_TIMING) == "device"
    name, category, track = (
        span.name,
        "phase",
        (_OWN, "compute stream" if on_device else "training thread"),
    )
    if span.name == names.lane(rank):
        name, category = f"step {step}", "step"
    if names.OPERATION in found:
        category, track = (
            "collective",
            (_GROUP, analysis.layout.name(str(found.get(names.GROUP, ""))).removeprefix("the ")),
        )
    if span.on_side_thread:
        track = _SIDE, f"{found[names.THREAD_NAME]} (thread {found.get(names.THREAD_ID)})"
    return Slice(
        rank, track, name, category, span.start, max(span.end, span.start + _SHORTEST_NS), arguments
    )


def _call(span: Span, index: int) -> Hashable:
    found = span.attributes
    request = Request(
        found[names.OPERATION], str(found.get(names.GROUP, "")), found.get(names.PEER), "", 0
    )
    return call_key(found[names.RANK], request, found.get(names.SEQUENCE, 0), index)


def _critical_path(analysis: Analysis) -> Iterator[Slice]:
    reached: dict[int, int] = {}
    for lanes, stretches in analysis.critical_paths():
        for rank, part, start, end in sorted(stretches, key=lambda stretch: stretch[2]):
            name = part.kind if isinstance(part, Compute) else part.operation
            first, last = (lanes[rank].start + round(each * 1e9) for each in (start, end))
            first = max(first, reached.get(rank, first))  # a replayed step may overrun the real one
            if last - first >= _SHORTEST_NS:
                reached[rank] = last
                track = _CRITICAL, "critical path"
                yield Slice(
                    rank,
                    track,
                    f"critical: {name}",
                    "critical_path",
                    first,
                    last,
                    {"critical_path": True},
                )


def _lay_out(slices: list[Slice]) -> dict[tuple[int, tuple[int, str], int], int]:
    """Sort the slices and give each its row. Returns a thread id for each rank, track and row."""
    slices.sort(key=lambda each: (each.start, -each.end, each.category != "step"))
    open_until: dict[tuple[int, tuple[int, str]], list[list[int]]] = defaultdict(list)
    for each in slices:
        rows = open_until[each.rank, each.track]
        for ends in rows:
            while ends and ends[-1] <= each.start:
                ends.pop()
        may_nest = each.track[0] in (_OWN, _SIDE)
        fits = (n for n, ends in enumerate(rows) if not ends or (may_nest and each.end <= ends[-1]))
        each.row = next(fits, len(rows))
        if each.row == len(rows):
            rows.append([])
        rows[each.row].append(each.end)
    # Perfetto takes a thread whose id is a process's for its main thread, and ids must not repeat.
    used = sorted({(each.rank, each.track, each.row) for each in slices})
    return {key: number for number, key in enumerate(used, used[-1][0] + 1 if used else 0)}


def _names(
    analysis: Analysis, threads: dict[tuple[int, tuple[int, str], int], int]
) -> Iterator[Event]:
    for number, rank in sorted(analysis.run.ranks.items()):
        stage = analysis.layout.stages.get(number)
        where = ", ".join(filter(None, (rank.host, None if stage is None else f"stage {stage}")))
        process = {"ph": "M", "pid": number, "tid": 0}
        name = names.lane(number) + (f" ({where})" if where else "")
        yield process | {"name": "process_name", "args": {"name": name}}
        yield process | {"name": "process_sort_index", "args": {"sort_index": number}}
    for (number, (_, name), row), tid in threads.items():
        thread = {"ph": "M", "pid": number, "tid": tid}
        yield thread | {
            "name": "thread_name",
            "args": {"name": f"{name} ({row + 1})" if row else name},
        }
        yield thread | {"name": "thread_sort_index", "args": {"sort_index": tid}}
