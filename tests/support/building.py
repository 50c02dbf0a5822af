"""Builds runs from spans with the names of docs/reference/telemetry.md, with no job and no files."""

import json
from collections import defaultdict

from msgspec.structs import replace

from torch_otel.model import names, ranks, step_table
from torch_otel.report import detectors
from torch_otel.report.collected import intake
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Run, Wanted, window
from torch_otel.report.facts import Analysis
from torch_otel.report.present import summary
from torch_otel.report.sources.attempts import Loaded

SIDE_THREAD = {names.THREAD_ID: 7, names.THREAD_NAME: "heartbeat"}
WORK = {"data": 0.01, "forward": 0.03, "backward": 0.05, "optimizer": 0.01}
"""A healthy step's own time, 100 ms in all."""


class Builder:
    """Times are in seconds, and each rank has a clock that its steps and stalls move on.

    With `older`, it writes only what the first release did.
    """

    def __init__(self, size, *, older=False, per_host=1):
        self.size, self.older, self.per_host = size, older, per_host
        self.spans = []
        self.now = defaultdict(float)
        self.numbers = defaultdict(int)
        self.items = defaultdict(int)
        self.sequences = defaultdict(int)
        self.spent = defaultdict(lambda: defaultdict(float, setup=1.0))
        self.notes = lambda step, rank: {}
        """More attributes for each step's span."""
        self.details = lambda step, rank: {}
        """More columns for each step's row, in seconds."""

    def span(self, name, rank, attributes=(), *, seconds=0.0, error=None):
        start = round(self.now[rank] * 1e9)
        found = {names.RUN_ID: "run", names.RANK: rank, **dict(attributes)}
        ids = "trace", str(len(self.spans)), ""
        self.spans.append(Span(name, *ids, start, start + round(seconds * 1e9), found, error, []))
        return self

    def step(self, rank, anchor=None, *, items=0, traced=True, between=0.0, **parts):
        """`parts` add to a healthy step. `between` is waiting that falls in the gap before it."""
        times = {
            name: WORK.get(name, 0) + parts.get(name, 0) for name in (*names.CAUSES, *names.PAUSES)
        }
        gap = times["checkpoint"] + times["evaluation"] + between
        duration, number = sum(times.values()) + between - gap, self.numbers[rank]
        self.now[rank] += gap
        self.items[rank] += items
        found = self._placement(rank)
        if self.older:
            row = {"step": number, "duration": duration, "gap": gap, "exposed": times["waiting"]}
            row |= {name: times[name] for name in names.CAUSES}
            found |= {f"pytorch.history.{column}": [value] for column, value in row.items()}
        else:
            row = {**times, "waiting": times["waiting"] + between, "gap": gap}
            found |= a_row(number, row | self.details(number, rank), anchor, items)
            found[names.RUN_DURATION] = self.now[rank] + duration
            found |= {names.RUN_ITEMS + "samples": self.items[rank]} if self.items[rank] else {}
            for name, seconds in (*times.items(), ("waiting", between)):
                activity = "compute" if name in names.COMPUTE else name
                self.spent[rank]["communication" if name == "waiting" else activity] += seconds
            found |= {names.RUN_TIME + name: seconds for name, seconds in self.spent[rank].items()}
        found |= self.notes(number, rank)
        if traced:
            found[names.STEP_NUMBER] = number
            found |= {names.STEP_ITEMS + "samples": items} if items else {}
        # An untraced step's row travels on a span that says nothing else.
        self.span(names.lane(rank), rank, found, seconds=duration)
        self.now[rank] += duration
        self.numbers[rank] += 1
        return self

    def train(
        self, steps, delays=lambda step, rank: {}, *, group="0", members=None, transfer=0.0, items=0
    ):
        """Steps that end in an all-reduce, at which everyone waits for the slowest and the `transfer`."""
        members = members or range(self.size)
        for step in range(steps):
            self.sequences[group] += 1
            extra = {rank: delays(step, rank) for rank in members}
            slowest = max(sum(parts.values()) for parts in extra.values())
            for rank, parts in extra.items():
                self.call(rank, self.sequences[group], group=group)
                self.step(
                    rank,
                    (group, self.sequences[group]),
                    items=items,
                    waiting=transfer + slowest - sum(parts.values()),
                    **parts,
                )
        return self

    def call(
        self,
        rank,
        sequence,
        operation="all_reduce",
        *,
        group="0",
        size=4,
        dtype="float32",
        more=(),
        seconds=0.001,
        error=None,
    ):
        found = {
            names.OPERATION: operation,
            names.GROUP: group,
            names.SEQUENCE: sequence,
            names.SIZE: size,
            names.DTYPE: dtype,
            names.STEP_NUMBER: self.numbers[rank],
            **dict(more),
        }
        return self.span(operation, rank, found, seconds=seconds, error=error)

    def stall(self, rank, issued, *waiting_in, members=None, reason=None, operation="all_reduce"):
        """`issued` is the last sequence by group, and `waiting_in` holds (group, sequence) pairs."""
        everyone = ranks.pack(range(self.size))
        groups = [
            {
                "group": group,
                "ranks": (members or {}).get(group, everyone),
                "issued": last,
                "completed": None,
            }
            for group, last in issued.items()
        ]
        call = {"operation": operation, "size": 4, "dtype": "float32", "device": False}
        in_flight = [
            {**call, "group": group, "sequence": sequence} for group, sequence in waiting_in
        ]
        found = {
            **self._placement(rank),
            names.STEP_NUMBER: self.numbers[rank],
            names.STACK: f"the stack of rank {rank}",
            names.STALL_GROUPS: list(map(json.dumps, groups)),
            names.STALL_IN_FLIGHT: list(map(json.dumps, in_flight)),
        }
        found |= {names.STALL_REASON: reason} if reason else {}
        self.span(names.STALL, rank, found, seconds=60)
        self.now[rank] += 61
        return self

    def exit(self, rank, error_type=None, *, code=None, message="planted"):
        """The rank's own exit, or with `code` its launcher's word of it."""
        found, error = self._placement(rank), error_type and message
        if error_type:
            found[names.ERROR_TYPE] = error_type
            self.span(names.lane(rank), rank, {names.STEP_NUMBER: self.numbers[rank]}, error=error)
        if code is not None:
            found[names.EXIT_CODE] = code
        return self.span(names.RANK_EXIT, rank, found, error=error)

    def analysis(self, *, every_span=False, steps=(None, None), **more):
        run = Run("run", "run", Wanted(window(*steps), every_span, **more))
        for span in self.spans:
            intake.add(run, replace(span, attributes=dict(span.attributes)))
        run.settle()
        return Analysis(run)

    def report(self, **options):
        analysis = self.analysis(**options)
        return summary.summarize(analysis, Loaded(analysis.run))

    def findings(self):
        return detectors.diagnose(self.analysis())

    def verdicts(self):
        return [(finding.kind, finding.ranks, finding.cause) for finding in self.findings()]

    def _placement(self, rank):
        return {names.WORLD_SIZE: self.size, names.HOST: f"node{rank // self.per_host}"}


def a_row(step, seconds, anchor=None, samples=0):
    """The attributes that carry it."""
    row = {"step": step, "samples": samples, "on_device": int("device_idle" in seconds)}
    row |= {name: step_table.ticks(each) for name, each in seconds.items()}
    row["group"], row["sequence"] = anchor or ("", 0)
    block = step_table.encode({name: [value] for name, value in row.items()})
    return {names.FORMAT: names.FORMAT_VERSION, names.STEP_BLOCKS: [block.decode()]}


def slow(culprit, when=lambda step: True, **parts):
    """Delays for `Builder.train`, on one rank."""
    return lambda step, rank: parts if rank == culprit and when(step) else {}
