"""What a report keeps of one attempt's spans."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch_otel.model import names
from torch_otel.model.step_table import Block
from torch_otel.report.collected.kept_spans import KeptSpans
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.rank_steps import RankSteps
from torch_otel.report.collected.timelines import Timelines
from torch_otel.report.collected.traced_steps import TracedSteps

TRANSFERS = names.TRANSFERS
MOST_SAMPLES = 1024
"""Of any figure that traced spans give again and again, such as a call's duration."""
_SAME_MOMENT_NS = 10**9

EVERY_STEP = range(1 << 62)
_MOST_SINGLE_STEPS = 2**16
"""Held one by one, of all ranks together."""
_MOST_UNSETTLED_ROWS = 2**14


class Totals(NamedTuple):
    """A rank's items since its first step began, and the seconds that they took."""

    written_at: int
    seconds: float
    items: dict[str, float]
    is_estimate: bool = False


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
    """A `stall` span, with the last sequence number issued and completed in each group."""

    span: Span
    in_flight: list[Waiting]
    """Without the calls that its host has issued and its stream has not got to."""
    issued: dict[str, int]
    completed: dict[str, int | None]
    arrived: dict[str, int]
    """The last that its compute stream got to. Empty where the device wasn't asked, or didn't say."""

    @property
    def reason(self) -> str | None:
        return self.span.attributes.get(names.STALL_REASON)

    @property
    def device(self) -> str | None:
        """What its compute stream was doing, if that is known."""
        doing = self.span.attributes.get(names.STALL_DEVICE)
        return None if doing is None else str(doing)


class Stop(NamedTuple):
    """Someone told a rank to end, so how it then ended is a consequence."""

    by: str
    """`launcher`, or `signal` for a preemption or Ctrl-C."""
    at: int
    exit_code: int


class Stage(NamedTuple):
    """A rank's part in a pipeline, as its schedule gave it."""

    schedule: str
    stages: int
    microbatches: int
    local: list[int]
    parameters: int

    @property
    def first_stage(self) -> int:
        return min(self.local)

    @property
    def has_last_stage(self) -> bool:
        return self.stages - 1 in self.local


@dataclass
class Rank:
    """What one rank said of itself. Step numbers are its own, and may differ from its peers'."""

    host: str | None = None
    steps: RankSteps = field(default_factory=RankSteps)
    steps_without_rows: int = 0
    tally: Counter[str] = field(default_factory=Counter)
    """The converter of an older format keeps these two."""
    first_traced: Span | None = None
    last_traced: Span | None = None
    totals: Totals | None = None
    """The latest that it wrote."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The attributes that `totals` came with, which hold every other `pytorch.run.*` too."""
    places: list[str] = field(default_factory=list)
    """The latest `pytorch.run.places`."""
    places_at: int = 0
    observed: dict[str, tuple[int, list[dict[str, Any]]]] = field(default_factory=dict)
    """By kind, the latest `pytorch.run.observed.*` and when it was written."""
    memory: dict[str, int] = field(default_factory=dict)
    """By kind, the most that it used."""
    memory_limits: dict[str, float] = field(default_factory=dict)
    memory_by_step: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    unmeasured: dict[str, float] = field(default_factory=dict)
    """By reason, in how many of its steps waiting could not be told from work."""
    throttled: dict[str, float] = field(default_factory=dict)
    """By reason, the share of readings in which its GPU's clocks were held down."""
    call_totals: list[str] = field(default_factory=list)
    """The latest `pytorch.run.calls`."""
    call_totals_at: int = 0
    spans_omitted: int = 0
    pipeline: Stage | None = None
    stall: Stall | None = None
    failed_call: Span | None = None
    """The last collective that failed on its training thread."""
    failed_step: Span | None = None
    exit: Span | None = None
    exit_code: int | None = None
    """From its launcher. None if it was stopped."""
    stop: Stop | None = None
    launchers_word: Span | None = None
    """The `rank.exit` that its launcher wrote for it."""
    oom_kills: int | None = None
    """In its cgroup, from when it joined to its death."""
    went_on_at: int = 0
    """The last time that its training thread is known to have been working."""

    clock_shift: int = 0
    """The furthest that its wall clock has been set back, as negative nanoseconds."""

    def entries(self, kind: str) -> list[dict[str, Any]]:
        """Of one of `names.OBSERVED`."""
        return self.observed.get(kind, (0, []))[1]

    @property
    def step_count(self) -> int:
        """Whether or not their rows have reached us."""
        traced = self.last_traced.attributes[names.STEP_NUMBER] + 1 if self.last_traced else 0
        return int(
            max(
                self.steps.count,
                traced,
                self.summary.get(names.RUN_STEPS, 0),
                self.steps_without_rows,
            )
        )

    @property
    def has_counted_every_call(self) -> bool:
        """Whether its totals of calls are as recent as its steps."""
        steps_at = self.totals.written_at if self.totals else 0
        return bool(self.call_totals) and self.call_totals_at >= steps_at

    @property
    def has_ended(self) -> bool:
        return bool(self.exit or self.launchers_word)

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
    last_step: int = -1
    """The latest step with such a call."""
    durations: array[float] = field(default_factory=lambda: array("d"))
    bandwidths: array[float] = field(default_factory=lambda: array("d"))


def window(first: int | None, last: int | None) -> range:
    """Both ends are in it, and either may be left open."""
    return range(first or 0, EVERY_STEP.stop if last is None else last + 1)


class Wanted(NamedTuple):
    """What to keep of a run."""

    steps: range = EVERY_STEP
    every_span: bool = False
    """Those of all its traced steps, which takes much more memory."""
    least_rows: int = 2**10
    """How many of each rank's steps to hold one by one, however many ranks there are."""


class Run:
    """One attempt of a job. `intake.add` fills it, and everything after loading only reads it."""

    def __init__(self, run_id: str, attempt_id: str, wanted: Wanted = Wanted()) -> None:  # noqa: B008
        self.run_id, self.attempt_id = run_id, attempt_id
        self.window, self._least_rows = wanted.steps, wanted.least_rows
        self.job: dict[str, str | None] = dict.fromkeys(("service", "scheduler", "name", "id"))
        self.is_under_run = False
        self.source: Literal["telemetry", "dumps", "traces"] = "telemetry"
        """The last two are Flight Recorder's and torch.profiler's files."""
        self.start, self.end = 1 << 63, 0
        self.launch_ids: set[str] = set()
        self.restart_count = 0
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
        self.roles: dict[str, tuple[str, str]] = {}
        """By group, its role and the library that gave it."""
        self.mesh_dimensions: dict[str, str] = {}
        self.described: set[str] = set()
        """The descriptions of groups that have been read. Every lane repeats them."""
        self.step_groups: set[str] = set()
        """The groups that training threads use inside steps."""
        self.timelines = Timelines()
        self.traced_steps = TracedSteps(every_step=wanted.every_span)
        self.kept = KeptSpans() if wanted.every_span else None
        self.comm_hook: str | None = None
        self.epochs: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MOST_SAMPLES))
        self.named: dict[str, list[Span]] = defaultdict(list)
        self.pipelines: set[tuple[str, str | None]] = set()
        self.seen: tuple[set[int], set[int]] = set(), set()
        """Hashes of the ids of the latest spans, and of those before, so that a duplicate counts once."""
        self.matched_entries = 0
        self.cut: set[str] = set()
        """The attributes that a backend has cut short."""
        self.is_itemized = True
        """False if checkpoints and evaluation were not recorded, and so count as waiting."""
        self.rows = 0
        self._unsettled: dict[int, list[Block]] = defaultdict(list)
        self._settled_rows = 0

    def add_block(self, rank: int, block: Block) -> None:
        """Arrays are slow to grow, so blocks wait until there are many, or until `settle`."""
        self._unsettled[rank].append(block)
        self.rows += len(block.step)
        if self.rows - self._settled_rows > max(_MOST_UNSETTLED_ROWS, 64 * self.world_size):
            self.settle()

    def settle(self) -> None:
        room = max(_MOST_SINGLE_STEPS // max(self.world_size, len(self.ranks)), self._least_rows)
        self._settled_rows = self.rows
        while self._unsettled:
            rank, blocks = self._unsettled.popitem()
            self.ranks[rank].steps.add(blocks, room, self.window)

    @property
    def is_a_job(self) -> bool:
        """Not a launcher's parent loading a checkpoint, nor ranks that then joined under another id."""
        if any(
            r.exit and names.ATTEMPT_SUCCESSOR in r.exit.attributes for r in self.ranks.values()
        ):
            return False
        traced = self.rows > 0 or any(rank.last_traced for rank in self.ranks.values())
        return self.world_size > 1 or traced or bool(self.calls or self.named.get(names.PLAN))

    @property
    def unseen_communication(self) -> str | None:
        """A library whose waits we can't tell from compute."""
        used = (rank.summary.get(names.RUN_UNSEEN_COMMUNICATION) for rank in self.ranks.values())
        return next(map(str, filter(None, used)), None)

    @property
    def wider_window(self) -> str | None:
        """What to tell a user whose `--steps` cuts through roll-ups."""
        cut = [step for rank in self.ranks.values() for step in rank.steps.cut_roll_ups or ()]
        if not cut:
            return None
        first, last = min(*cut, self.window.start), max(*cut, self.window.stop - 1)
        wider = f"{first}:{'' if self.window.stop == EVERY_STEP.stop else last}"
        return f"A roll-up can't be split, so ask for --steps {wider}"

    @property
    def has_ended(self) -> bool:
        return not self.missing_ranks and all(rank.has_ended for rank in self.ranks.values())

    @property
    def was_signalled(self) -> bool:
        """From outside, as by a preemption or Ctrl-C."""
        return any(rank.stop and rank.stop.by == "signal" for rank in self.ranks.values())

    def came_before_any_signal(self, time: int) -> bool:
        """A crash on one node makes a scheduler signal the others, and is still the cause."""
        stops = (rank.stop for rank in self.ranks.values() if rank.stop)
        return all(time < stop.at - _SAME_MOMENT_NS for stop in stops if stop.by == "signal")

    def follows(self, other: Run) -> bool:
        """Whether `other` is an earlier attempt of the same run or the same launch."""
        related = other.run_id == self.run_id or not other.launch_ids.isdisjoint(self.launch_ids)
        restarted = other.run_id == self.run_id or other.restart_count < self.restart_count
        return related and restarted and other.start < self.start and other.end < self.end

    @property
    def is_joining(self) -> bool:
        """Every rank that it knows of has stalled in `init_process_group`, and done nothing else."""
        stacks = [r.stall and r.stall.span.attributes.get(names.STACK) for r in self.ranks.values()]
        stuck = all("init_process_group" in str(stack) for stack in stacks)
        return stuck and self.is_a_job and not self.calls

    @property
    def backend(self) -> str:
        """Of the default group. Empty if the set-up trace is missing."""
        return str(self.attribute(names.SETUP, names.BACKEND) or "")

    def attribute(self, span_name: str, name: str) -> Any:
        """From the first of the `named` spans that has it, or None."""
        found = (span.attributes.get(name) for span in self.named.get(span_name, ()))
        return next((value for value in found if value is not None), None)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - self.ranks.keys())
