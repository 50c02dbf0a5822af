"""A rank's rows of the step table, and its totals. They ride on the next span that is exported."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add, mul, sub
from typing import Any

from torch_otel.model import limits, names, step_table
from torch_otel.model.records import Attributes
from torch_otel.process.steps.measuring import ACTIVITIES, Batch, Figures

_MOST_ROWS = 1024
_BLOCK_BYTES = 2000
"""Some backends cut attributes at 2,048."""
_MOST_UNITS = 16


@dataclass
class _Run:
    start: float
    end: float = 0.0
    items: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    warm_up: Attributes = field(default_factory=dict)
    """Empty until it is over: after the first steps, and those right behind them that compile."""

    def add(self, batch: Batch) -> None:
        """Steps that may end the warm-up come one at a time."""
        is_over = self.steps >= limits.WARM_UP_STEPS and not any(batch.spent["compilation"])
        if is_over and not self.warm_up:
            self.warm_up = {names.RUN_WARM_UP_ITEMS + unit: n for unit, n in self.items.items()}
            self.warm_up[names.RUN_WARM_UP] = self.end - self.start
        self.steps, self.end = self.steps + len(batch.steps), batch.steps[-1].end


class StepRows:
    """Lets a report see every step, and not only the traced ones. Only our thread uses it."""

    def __init__(self) -> None:
        self.notes: Attributes = {}
        self.untold: tuple[float, float] | None = None
        """The start and end of the steps that no span has carried yet."""
        self.summaries: list[Callable[[], Attributes]] = []
        """Each gives more attributes that describe the run so far."""
        self.long_summaries: list[Callable[[], Attributes]] = []
        """The same, but left out of a brief account."""
        self.segments: Sequence[int] = ()
        """The steps that begin one, apart from the first."""
        self._counts: Counter[str] = Counter()
        self._steps: list[Figures] = []
        self._known: dict[str, list[Any]] = defaultdict(list)
        """The columns of those steps that their figures lack."""
        self._runs: dict[str, _Run] = {}
        """By mode."""
        limit = os.getenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT") or os.getenv(
            "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", ""
        )
        self._block_bytes = (
            min(int(limit), _BLOCK_BYTES) if limit.strip().isdecimal() else _BLOCK_BYTES
        )

    @property
    def room(self) -> int:
        """For how many more steps."""
        return _MOST_ROWS - len(self._steps)

    def add(
        self,
        first: int,
        batch: Batch,
        host: Mapping[str, Sequence[float]],
        *,
        shadowed: bool = False,
    ) -> None:
        """`first` is a step's number. `host` has the columns that come from counters outside steps."""
        steps = batch.steps
        self._runs.setdefault(batch.mode, _Run(steps[0].start)).add(batch)
        self.untold = self.untold[0] if self.untold else steps[0].start, steps[-1].end
        self._steps += steps
        self._known["step"] += range(first, first + len(steps))
        self._known["unmeasured"] += [int(shadowed or not batch.is_measured)] * len(steps)
        for name, seconds in host.items():
            self._known[name] += seconds
        self._counts[names.RUN_STEPS] = first + len(steps)
        if shadowed:
            self._counts[names.RUN_SHADOWED] += len(steps)
        else:
            self.add_items(batch.mode, batch.items)
            if why := steps[0].unmeasured:
                self._counts[names.RUN_UNMEASURED + why] += len(steps)

    def add_items(self, mode: str, items: dict[str, float]) -> None:
        if run := self._runs.get(mode):
            for unit, count in items.items():
                if unit in run.items or len(run.items) < _MOST_UNITS:
                    run.items[unit] = run.items.get(unit, 0) + count

    def take(self, *, brief: bool = False) -> Attributes:
        self.untold = None
        attributes: Attributes = {names.FORMAT: names.FORMAT_VERSION}
        if self._steps:
            attributes[names.STEP_BLOCKS] = self._blocks(_columns(self._steps, self._known))
            self._steps, self._known = [], defaultdict(list)
        if self.segments:
            attributes[names.RUN_SEGMENTS] = list(self.segments)
        if run := self._runs.get("train") or next(iter(self._runs.values()), None):
            attributes[names.RUN_DURATION] = run.end - run.start
            attributes.update({names.RUN_ITEMS + unit: n for unit, n in run.items.items()})
            attributes.update(run.warm_up)
        for summary in self.summaries if brief else self.summaries + self.long_summaries:
            attributes.update(summary())
        return {**attributes, **self._counts, **self.notes}

    def _blocks(self, columns: Mapping[str, Sequence[Any]]) -> list[str]:
        text, count = step_table.encode(columns), len(columns["step"])
        if len(text) <= self._block_bytes or count == 1:
            return [text.decode()]
        each = max(count * self._block_bytes * 7 // 8 // len(text), 1)
        parts = (
            {name: values[at : at + each] for name, values in columns.items()}
            for at in range(0, count, each)
        )
        return [block for part in parts for block in self._blocks(part)]


def _columns(steps: list[Figures], known: dict[str, list[Any]]) -> dict[str, Sequence[Any]]:
    numbers, unmeasured = known.pop("step"), known.pop("unmeasured")
    spent = dict(zip(ACTIVITIES, zip(*[each.spent for each in steps], strict=True), strict=True))
    whole = [sum(each.spent) for each in steps]
    times: dict[str, Sequence[float]] = {
        **spent,
        **known,
        "other": list(map(add, spent["other"], spent["preparing"])),
        "first_batch": [each.first_batch for each in steps],
        "rollout_wait": [each.rollout_wait for each in steps],
        "device_idle": [each.device_idle or 0.0 for each in steps],
    }
    if any(unmeasured):
        for name in times.keys() - {"paused"}:
            times[name] = [s * (not lost) for s, lost in zip(times[name], unmeasured, strict=True)]
        rest = map(sub, whole, spent["paused"])
        times["unknown"] = list(map(mul, rest, unmeasured))
    times["gap"] = [total - each.duration for total, each in zip(whole, steps, strict=True)]
    groups, sequences = zip(*[each.anchor for each in steps], strict=True)
    return {
        "step": numbers,
        **{name: step_table.all_ticks(seconds) for name, seconds in times.items() if any(seconds)},
        **{
            unit: [round(min(each.items.get(unit, 0), 2**53)) for each in steps]
            for unit in step_table.ITEMS
        },
        "unmeasured": unmeasured,
        "on_device": [
            int(s.on_device and not lost) for s, lost in zip(steps, unmeasured, strict=True)
        ],
        "group": groups,
        "sequence": sequences,
    }
