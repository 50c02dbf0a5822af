"""Adds spans to a run, one at a time and in any order."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from itertools import pairwise
from sys import intern
from typing import Any

from msgspec.structs import replace

from torch_otel.model import names, ranks, step_table
from torch_otel.report.collected import cut_text, format_1, otlp, replay_intake
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import (
    MOST_SAMPLES,
    TRANSFERS,
    Rank,
    Run,
    Signature,
    Stall,
    Stop,
    Totals,
    Waiting,
)

_KEPT_BY_NAME = (names.PLAN, names.SETUP, names.DDP_INIT, names.DEVICE_ERROR)
_MOST_REMEMBERED = 2**17
"""Of spans' ids, and of calls that are matched between ranks."""
_signature = functools.lru_cache(maxsize=4096)(Signature.of)  # equal calls share one object


def add(run: Run, span: Span) -> None:
    """Raises one of `errors.MALFORMED` if an attribute is not as docs/reference/telemetry.md says."""
    key = hash((span.trace_id, span.span_id))
    if key in run.seen[0] or key in run.seen[1]:
        return
    _add_new(run, span)  # first, so that one that is refused is refused again
    if len(run.seen[0]) >= _MOST_REMEMBERED:
        run.seen = set(), run.seen[0]
    run.seen[0].add(key)


def _add_new(run: Run, span: Span) -> None:
    found = span.attributes
    number = whole(found[names.RANK], names.RANK)
    rank = run.ranks[number]
    if shift := found.get(names.CLOCK_SHIFT):  # order must not change when the clock is set
        span = replace(span, start=span.start - shift, end=span.end - shift)
        rank.clock_shift = min(rank.clock_shift, shift)
    run.spans += 1
    if span.start < run.start:
        run.start = span.start
    if span.end > run.end:
        run.end = span.end
    step = found.get(names.STEP_NUMBER)
    if step is not None and step not in run.window and _is_only_a_sample(span):
        return
    if names.OPERATION in found:
        _add_call(run, span, number, rank, step)
    elif span.name in names.PHASES and step is not None:
        if not span.on_side_thread:
            run.timelines.add(step, number, span)
            rank.went_on_at = max(rank.went_on_at, span.start)
            replay_intake.add_phase(run, span, number, step)
    elif found.get(names.STEP_PHASE) != span.name:  # a third party's phase may have any name
        _add_other(run, span, number, rank, step)
    if run.kept is not None and step is not None:
        run.kept.add(step, span)


def _is_only_a_sample(span: Span) -> bool:
    return span.error is None and names.WORLD_SIZE not in span.attributes


def _add_call(run: Run, span: Span, number: int, rank: Rank, step: int | None) -> None:
    """A side thread's call is counted and matched, but says nothing of where training is."""
    found = span.attributes
    training = names.THREAD_NAME not in found
    operation, group = str(found[names.OPERATION]), intern(str(found.get(names.GROUP, "")))
    origin, size = intern(str(found.get(names.ORIGIN, "other"))), int(found.get(names.SIZE, 0))
    calls = run.calls[operation, group, origin, number]
    calls.count += 1
    calls.size += size
    run.members[group].add(number)
    if names.MESH_DIMENSION in found:
        run.mesh_dimensions[group] = str(found[names.MESH_DIMENSION])
    seconds = -1.0
    if span.error is not None:
        calls.errors += 1
        run.members[group].update(ranks.unpack(str(found.get(names.GROUP_RANKS, ""))))
        if training and (rank.failed_call is None or span.end > rank.failed_call.end):
            rank.failed_call = span
    elif found.get(names.TIMING) != "launch":
        seconds = span.seconds
        calls.durations.append(seconds)
        if bandwidth := found.get(names.BUS_BANDWIDTH):
            calls.bandwidths.append(bandwidth)
        if len(calls.durations) > MOST_SAMPLES:
            del calls.durations[::2], calls.bandwidths[::2]
        if training and span.start > rank.went_on_at:
            rank.went_on_at = span.start
    signature = operation, size, found.get(names.DTYPE), bool(found.get(names.SPARSE))
    _match(run, group, int(found.get(names.SEQUENCE, 0)), number, signature, seconds, origin)
    if step is not None:
        detail = _detail(size, group)
        if step > calls.last_step:
            calls.last_step = step
        if training:
            run.step_groups.add(group)
            replay_intake.add_call(run, span, number, step, timed=seconds >= 0)
        else:
            detail += f", on the thread {found[names.THREAD_NAME]}"
        run.timelines.add(step, number, span, detail)


@functools.lru_cache(maxsize=4096)
def _detail(size: int, group: str) -> str:
    return f"{size:,} B, group {group}"


def _match(
    run: Run,
    group: str,
    sequence: int,
    rank: int,
    raw: tuple[Any, ...],
    seconds: float,
    origin: str,
) -> None:
    if sequence and raw[0] not in TRANSFERS and not group.startswith("unregistered"):
        run.matched[group, sequence].append((rank, _signature(*raw), seconds, origin))
        run.matched_entries += 1
        if run.matched_entries > _MOST_REMEMBERED:
            _forget_early_matches(run)


def _forget_early_matches(run: Run) -> None:
    """The earlier half of each group's, apart from those on which ranks disagree."""
    by_group: dict[str, list[int]] = defaultdict(list)
    for group, sequence in sorted(run.matched):
        by_group[group].append(sequence)
    for group, sequences in by_group.items():
        for sequence in sequences[: len(sequences) // 2]:
            if len({entry[1] for entry in run.matched[group, sequence]}) == 1:
                del run.matched[group, sequence]
    run.matched_entries = _MOST_REMEMBERED // 2


def _add_other(run: Run, span: Span, number: int, rank: Rank, step: int | None) -> None:
    found = span.attributes
    otlp.check_format(version := found.get(names.FORMAT, 1))
    cut_text.mend(found, run.cut)
    if names.WORLD_SIZE in found:
        run.world_size = max(run.world_size, whole(found[names.WORLD_SIZE], names.WORLD_SIZE))
        rank.host = str(found.get(names.HOST, "")) or rank.host
        said = span.service, *map(found.get, (names.JOB_SCHEDULER, names.JOB_NAME, names.JOB_ID))
        if number == 0 or not any(run.job.values()):
            run.job.update(
                (key, str(value)) for key, value in zip(run.job, said, strict=True) if value
            )
        run.is_under_run |= names.UNDER_RUN in found
        if names.LAUNCH_ID in found:
            run.launch_ids.add(str(found[names.LAUNCH_ID]))
            run.restart_count = max(run.restart_count, int(found.get(names.RESTART_COUNT, 0)))
    is_lane = span.name == names.lane(number) and step is not None
    if version < names.FORMAT_VERSION:
        ended = is_lane and span.error is None and not found.get(names.STEP_PARTIAL)
        format_1.convert(run, number, span, ends_a_step=ended)
    for text in found.get(names.STEP_BLOCKS, ()):
        run.add_block(number, step_table.decode(text))
    if names.RUN_GROUPS in found:
        replay_intake.add_groups(run, found[names.RUN_GROUPS])
    rank.spans_omitted += int(found.get(names.SPANS_OMITTED, 0))
    if names.RUN_CALLS in found and span.end >= rank.call_totals_at:
        rank.call_totals, rank.call_totals_at = found[names.RUN_CALLS], span.end
    if names.RUN_DURATION in found:
        _add_totals(rank, span)
    if names.RUN_PLACES in found and span.end >= rank.places_at:
        rank.places, rank.places_at = found[names.RUN_PLACES], span.end
    for kind in _after(names.RUN_OBSERVED, tuple(found)):
        if span.end >= rank.observed.get(kind, (0,))[0]:
            entries = map(dict, map(json.loads, found[names.RUN_OBSERVED + kind]))
            rank.observed[kind] = span.end, list(filter(None, entries))
    if names.RUN_MEMORY + "step" in found:
        _add_memory_trend(rank, found)
    if span.name == names.STALL:
        _add_stall(run, span, number, rank)
    elif span.name == names.RANK_EXIT:
        _add_exit(run, span, number, rank)
    elif span.name == names.PROGRESS:
        rank.went_on_at = max(rank.went_on_at, span.end)
    elif span.name == names.EPOCH:
        for name, rate in _prefixed(found, names.EPOCH_THROUGHPUT).items():
            run.epochs[name].append(rate)
    elif is_lane and step is not None:
        _add_lane(run, span, number, rank, step)
    elif span.name == names.PIPELINE_INIT:
        run.pipelines.add((str(found.get(names.PIPELINE_CLASS)), found.get(names.PIPELINE_TYPE)))
    elif span.name in _KEPT_BY_NAME:
        kept = run.named[span.name]
        kept.append(replace(span, events=[otlp.attributes(event) for event in span.events]))
        kept.sort(key=lambda each: each.start)
        del kept[:-8]


def _add_memory_trend(rank: Rank, found: dict[str, Any]) -> None:
    steps = list(map(int, found[names.RUN_MEMORY + "step"]))
    for kind in _after(names.RUN_MEMORY, tuple(found)):
        if kind != "step":
            sizes = zip(steps, map(float, found[names.RUN_MEMORY + kind]), strict=True)
            for step, size in sizes:  # a reading at a step's end is the better one
                rank.memory_by_step[kind].setdefault(step, size)
            _thin(rank.memory_by_step[kind])


def _thin(readings: dict[int, float]) -> None:
    """Keep them spread evenly over the run, with the first and the last."""
    if len(readings) > MOST_SAMPLES:
        first, *steps, last = sorted(readings)
        stride = (last - first) * 2 // MOST_SAMPLES + 1
        for step, following in pairwise(steps):
            if step // stride == following // stride:
                del readings[step]


def _add_totals(rank: Rank, span: Span) -> None:
    """The latest counts, not the longest: totals start again when training follows evaluation."""
    seconds, known = float(span.attributes[names.RUN_DURATION]), rank.totals
    if (
        known is None
        or known.is_estimate
        or (span.end, seconds) > (known.written_at, known.seconds)
    ):
        rank.totals = Totals(span.end, seconds, _prefixed(span.attributes, names.RUN_ITEMS))
        rank.summary = span.attributes
        rank.unmeasured = _prefixed(span.attributes, names.RUN_UNMEASURED)
        rank.throttled = _prefixed(span.attributes, names.RUN_THROTTLED)


def _add_lane(run: Run, span: Span, number: int, rank: Rank, step: int) -> None:
    found = span.attributes
    if step in run.window:
        run.timelines.add(step, number, span)
    for kind, size in _prefixed(found, names.MEMORY + "usage.").items():
        rank.memory[kind] = max(rank.memory.get(kind, 0), int(size))
        mapped = float(found.get(names.MEMORY_FILES, 0)) if kind == "process" else 0.0
        rank.memory_by_step[kind][step] = size - mapped
        _thin(rank.memory_by_step[kind])
    run.comm_hook = found.get(names.DDP_COMM_HOOK.name, run.comm_hook)
    rank.memory_limits.update(_prefixed(found, names.MEMORY + "limit."))
    if span.error is not None:
        rank.failed_step = span
    elif not found.get(names.STEP_PARTIAL):
        rank.went_on_at = max(rank.went_on_at, span.end)
        if not found.get(names.STEP_JOINED):
            replay_intake.add_lane(run, span, number, step)
            if rank.first_traced is None or span.start < rank.first_traced.start:
                rank.first_traced = span
            if rank.last_traced is None or span.end > rank.last_traced.end:
                rank.last_traced = span


def _add_exit(run: Run, span: Span, number: int, rank: Rank) -> None:
    found = span.attributes
    if names.EXIT_CODE not in found:
        rank.exit = span
        return
    rank.launchers_word = span
    if names.STOPPED_BY in found:
        rank.stop = Stop(str(found[names.STOPPED_BY]), span.start, int(found[names.EXIT_CODE]))
    else:
        rank.exit_code = int(found[names.EXIT_CODE])
        rank.oom_kills = int(found[names.OOM_KILLS]) if names.OOM_KILLS in found else None
    _match_listed(run, number, list(map(json.loads, found.get(names.LAST_CALLS) or ())))


def _match_listed(run: Run, number: int, calls: list[dict[str, Any]]) -> None:
    for call in calls:
        raw = str(call["operation"]), int(call["size"]), call.get("dtype"), "sparse" in call
        _match(run, str(call["group"]), int(call["sequence"]), number, raw, -1.0, "")


def _add_stall(run: Run, span: Span, number: int, rank: Rank) -> None:
    def entries(name: str) -> list[dict[str, Any]]:
        return [json.loads(entry) for entry in span.attributes.get(name) or ()]

    groups, in_flight = entries(names.STALL_GROUPS), entries(names.STALL_IN_FLIGHT)
    for group in groups:
        run.members[str(group["group"])].update(ranks.unpack(group["ranks"]))
    _match_listed(run, number, in_flight + entries(names.STALL_HISTORY))
    if rank.stall is None or span.end > rank.stall.span.end:
        rank.stall = Stall(
            span,
            [
                Waiting(
                    str(c["operation"]),
                    str(c["group"]),
                    int(c["sequence"]),
                    c.get("peer"),
                    c["device"],
                )
                for c in in_flight
                if c.get("arrived", True)
            ],
            {str(group["group"]): int(group["issued"]) for group in groups},
            {str(group["group"]): group["completed"] for group in groups},
            {str(group["group"]): int(group["arrived"]) for group in groups if "arrived" in group},
        )
    if (step := span.attributes.get(names.STEP_NUMBER)) is not None:
        run.timelines.add(step, number, span)


def _prefixed(attributes: dict[str, Any], prefix: str) -> dict[str, float]:
    return {rest: float(attributes[prefix + rest]) for rest in _after(prefix, tuple(attributes))}


@functools.lru_cache(maxsize=256)  # most lanes have the same names
def _after(prefix: str, keys: tuple[str, ...]) -> list[str]:
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def whole(value: Any, name: str) -> int:
    if type(value) is not int or not 0 <= value <= ranks.MOST_RANKS:
        raise ValueError(f"{name} is {value!r}, not an integer from 0 to {ranks.MOST_RANKS}")
    return value
