"""What a report keeps of one attempt's spans. It takes them one at a time, in any order."""

from __future__ import annotations

import functools
import json
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from sys import intern
from typing import Any, NamedTuple

from torch_otel.model import names, ranks
from torch_otel.report import otlp
from torch_otel.report.otlp import Span
from torch_otel.report.timelines import Timelines

TRANSFERS = ("send", "recv")
_KEPT_BY_NAME = (names.PLAN, names.SETUP)


class Row(NamedTuple):
    """One rank's step, in seconds."""

    duration: float
    gap: float
    exposed: float
    own: tuple[float, ...]
    """By `names.CAUSES`."""


class Signature(NamedTuple):
    """What all members must agree on. None where they needn't."""

    operation: str
    size: int | None
    dtype: str | None

    @classmethod
    def of(cls, operation: str, size: int, dtype: str | None, sparse: bool) -> Signature:
        if operation == "barrier":
            return cls(operation, None, None)
        return cls(operation, None if sparse or operation == "all_to_all" else size, dtype)


class Waiting(NamedTuple):
    """An operation that a rank was in when it stalled or failed."""

    operation: str
    group: str
    sequence: int
    peer: int | None
    device: bool = False


@dataclass
class Stall:
    span: Span
    in_flight: list[Waiting]
    issued: dict[str, int]
    completed: dict[str, int | None]


@dataclass
class Rank:
    host: str | None = None
    rows: dict[int, Row] = field(default_factory=dict)
    traced: dict[int, float] = field(default_factory=dict)
    """The durations of its complete, traced steps."""
    items: Counter[str] = field(default_factory=Counter)
    memory: dict[str, int] = field(default_factory=dict)
    stall: Stall | None = None
    failed_call: Span | None = None
    failed_step: Span | None = None
    exit: Span | None = None
    exit_code: int | None = None
    went_on_at: int = 0
    """The last time that it is known to have been working."""

    @property
    def interrupted(self) -> Span | None:
        """Its exit, if that was by Ctrl-C."""
        kind = self.exit and self.exit.attributes.get(names.ERROR_TYPE)
        return self.exit if kind == "KeyboardInterrupt" else None


@dataclass
class Calls:
    """One rank's traced calls of one kind."""

    count: int = 0
    size: int = 0
    errors: int = 0
    durations: array[float] = field(default_factory=lambda: array("d"))
    bandwidths: array[float] = field(default_factory=lambda: array("d"))


class Run:
    def __init__(self, run_id: str, attempt_id: str) -> None:
        self.run_id, self.attempt_id = run_id, attempt_id
        self.start = 1 << 63
        self.spans = 0
        self.world_size = 1
        self.ranks: dict[int, Rank] = defaultdict(Rank)
        self.calls: dict[tuple[str, str, str, int], Calls] = defaultdict(Calls)
        """By operation, group, origin and rank."""
        self.matched: dict[tuple[str, int], list[tuple[int, Signature, float, str]]] = defaultdict(
            list
        )
        """By group and sequence: each rank's signature, duration (or -1) and origin."""
        self.members: dict[str, set[int]] = defaultdict(set)
        self.step_groups: set[str] = set()
        self.phases: dict[tuple[int, int, str], float] = defaultdict(float)
        """Traced time by rank, step and phase."""
        self.timelines = Timelines()
        self.epochs: dict[str, list[float]] = defaultdict(list)
        self.named: dict[str, list[Span]] = defaultdict(list)
        self.pipelines: set[tuple[str, str | None]] = set()
        self._seen: set[int] = set()
        self._signatures: dict[tuple[Any, ...], Signature] = {}

    @property
    def is_a_job(self) -> bool:
        """Not a launcher's parent loading a checkpoint, nor ranks that then joined under another id."""
        if any(
            r.exit and names.ATTEMPT_SUCCESSOR in r.exit.attributes for r in self.ranks.values()
        ):
            return False
        traced = any(rank.traced for rank in self.ranks.values())
        return self.world_size > 1 or traced or bool(self.calls or self.named.get(names.PLAN))

    @property
    def is_joining(self) -> bool:
        """Every rank that it knows of has stalled in `init_process_group`, and done nothing else."""
        stacks = [r.stall and r.stall.span.attributes.get(names.STACK) for r in self.ranks.values()]
        stuck = all("init_process_group" in str(stack) for stack in stacks)
        return stuck and self.is_a_job and not self.calls

    @property
    def steps(self) -> int:
        return 1 + max(
            max(r.rows.keys() | r.traced.keys(), default=-1) for r in self.ranks.values()
        )

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - self.ranks.keys())

    def add(self, span: Span) -> None:
        key = hash((span.trace_id, span.span_id))
        if key in self._seen:
            return
        self._seen.add(key)
        self.spans += 1
        self.start = min(self.start, span.start)
        found = span.attributes
        number = _whole(found[names.RANK], names.RANK)
        rank = self.ranks[number]
        step = found.get(names.STEP_NUMBER)
        if step is not None and type(step) is not int:
            raise ValueError(f"{names.STEP_NUMBER} is {step!r}, not an integer")
        if names.OPERATION in found:
            self._add_call(span, number, rank, step)
        elif span.name in names.PHASES and step is not None:
            self.phases[number, step, span.name] += span.seconds
            self.timelines.add(step, number, span)
            rank.went_on_at = max(rank.went_on_at, span.start)
        else:
            self._add_other(span, number, rank, step)

    def _add_call(self, span: Span, number: int, rank: Rank, step: int | None) -> None:
        found = span.attributes
        operation, group = str(found[names.OPERATION]), intern(str(found.get(names.GROUP, "")))
        origin, size = intern(str(found.get(names.ORIGIN, "other"))), int(found.get(names.SIZE, 0))
        calls = self.calls[operation, group, origin, number]
        calls.count += 1
        calls.size += size
        self.members[group].add(number)
        seconds = -1.0
        if span.error is not None:
            calls.errors += 1
            self.members[group].update(ranks.unpack(str(found.get(names.GROUP_RANKS, ""))))
            if rank.failed_call is None or span.end > rank.failed_call.end:
                rank.failed_call = span
        elif found.get(names.TIMING) != "launch":
            seconds = span.seconds
            calls.durations.append(seconds)
            if bandwidth := found.get(names.BUS_BANDWIDTH):
                calls.bandwidths.append(bandwidth)
            rank.went_on_at = max(rank.went_on_at, span.start)
        signature = operation, size, found.get(names.DTYPE), names.SPARSE in found
        self._match(group, int(found.get(names.SEQUENCE, 0)), number, signature, seconds, origin)
        if step is not None:
            self.step_groups.add(group)
            self.timelines.add(step, number, span, f"{size:,} B, group {group}")

    def _match(
        self,
        group: str,
        sequence: int,
        rank: int,
        raw: tuple[Any, ...],
        seconds: float,
        origin: str,
    ) -> None:
        if sequence and raw[0] not in TRANSFERS and not group.startswith("unregistered"):
            signature = self._signatures.get(raw) or self._signatures.setdefault(
                raw, Signature.of(*raw)
            )
            self.matched[group, sequence].append((rank, signature, seconds, origin))

    def _add_other(self, span: Span, number: int, rank: Rank, step: int | None) -> None:
        found = span.attributes
        if int(found.get(names.FORMAT, 1)) > names.FORMAT_VERSION:
            raise ValueError(
                f"format {found[names.FORMAT]} is from a newer torch-otel; upgrade this one"
            )
        if names.WORLD_SIZE in found:
            self.world_size = max(
                self.world_size, _whole(found[names.WORLD_SIZE], names.WORLD_SIZE)
            )
            rank.host = str(found.get(names.HOST, "")) or rank.host
        if names.HISTORY + "step" in found:
            columns = (found[names.HISTORY + column] for column in names.HISTORY_COLUMNS)
            for past, *times in zip(*columns, strict=True):
                duration, gap, exposed, *own = map(float, times)
                rank.rows[int(past)] = Row(duration, gap, exposed, tuple(own))
        if span.name == names.STALL:
            self._add_stall(span, number, rank)
        elif span.name == names.RANK_EXIT:
            if names.EXIT_CODE in found:
                rank.exit_code = int(found[names.EXIT_CODE])
            else:
                rank.exit = span
        elif span.name == names.EPOCH:
            for name, rate in _prefixed(found, names.EPOCH_THROUGHPUT).items():
                self.epochs[name].append(rate)
        elif span.name == names.lane(number) and step is not None:
            self._add_lane(span, number, rank, step)
        elif span.name == names.PIPELINE_INIT:
            self.pipelines.add(
                (str(found.get(names.PIPELINE_CLASS)), found.get(names.PIPELINE_TYPE))
            )
        elif span.name in _KEPT_BY_NAME:
            kept = self.named[span.name]
            kept.append(span._replace(events=[otlp.attributes(event) for event in span.events]))
            kept.sort(key=lambda each: each.start)
            del kept[:-8]

    def _add_lane(self, span: Span, number: int, rank: Rank, step: int) -> None:
        found = span.attributes
        self.timelines.add(step, number, span)
        for kind, size in _prefixed(found, names.MEMORY + "usage.").items():
            rank.memory[kind] = max(rank.memory.get(kind, 0), int(size))
        if span.error is not None:
            rank.failed_step = span
        elif not found.get(names.STEP_PARTIAL):
            rank.went_on_at = max(rank.went_on_at, span.end)
            if not found.get(names.STEP_JOINED):
                rank.traced[step] = span.seconds
                rank.items.update(_prefixed(found, names.STEP_ITEMS))

    def _add_stall(self, span: Span, number: int, rank: Rank) -> None:
        def entries(name: str) -> list[dict[str, Any]]:
            return [json.loads(entry) for entry in span.attributes.get(name) or ()]

        groups, in_flight = entries(names.STALL_GROUPS), entries(names.STALL_IN_FLIGHT)
        for group in groups:
            self.members[str(group["group"])].update(ranks.unpack(group["ranks"]))
        for call in in_flight + entries(names.STALL_HISTORY):
            raw = str(call["operation"]), int(call["size"]), call.get("dtype"), "sparse" in call
            self._match(str(call["group"]), int(call["sequence"]), number, raw, -1.0, "")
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
                ],
                {str(group["group"]): int(group["issued"]) for group in groups},
                {str(group["group"]): group["completed"] for group in groups},
            )
        if (step := span.attributes.get(names.STEP_NUMBER)) is not None:
            self.timelines.add(step, number, span)


def _prefixed(attributes: dict[str, Any], prefix: str) -> dict[str, float]:
    return {rest: float(attributes[prefix + rest]) for rest in _after(prefix, tuple(attributes))}


@functools.lru_cache(maxsize=256)  # most lanes have the same names
def _after(prefix: str, keys: tuple[str, ...]) -> list[str]:
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def _whole(value: Any, name: str) -> int:
    if type(value) is not int or not 0 <= value <= ranks.MOST_RANKS:
        raise ValueError(f"{name} is {value!r}, not an integer from 0 to {ranks.MOST_RANKS}")
    return value
