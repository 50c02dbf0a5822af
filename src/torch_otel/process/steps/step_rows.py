"""A rank's rows of the step table, and its totals. They ride on the next span that is exported."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_otel.model import limits, names, step_table
from torch_otel.model.records import Attributes
from torch_otel.process.steps.measuring import Figures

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

    def add_step(self, figures: Figures) -> None:
        if not (self.warm_up or self.steps < limits.WARM_UP_STEPS or figures.spent["compilation"]):
            self.warm_up = {names.RUN_WARM_UP_ITEMS + unit: n for unit, n in self.items.items()}
            self.warm_up[names.RUN_WARM_UP] = self.end - self.start
        self.steps, self.end = self.steps + 1, figures.end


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
        self._rows: list[dict[str, Any]] = []
        self._runs: dict[str, _Run] = {}
        """By mode."""
        limit = os.getenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT") or os.getenv(
            "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", ""
        )
        self._block_bytes = (
            min(int(limit), _BLOCK_BYTES) if limit.strip().isdecimal() else _BLOCK_BYTES
        )

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= _MOST_ROWS

    def add_step(
        self, number: int, mode: str, figures: Figures, host: Mapping[str, float], *, shadowed: bool
    ) -> None:
        """`host` has the seconds of the columns that come from counters outside the step."""
        self._runs.setdefault(mode, _Run(figures.start)).add_step(figures)
        self.untold = self.untold[0] if self.untold else figures.start, figures.end
        self._rows.append(
            _row(number, figures, host, is_measured=bool(figures.parts) and not shadowed)
        )
        self._counts[names.RUN_STEPS] = number + 1
        if shadowed:
            self._counts[names.RUN_SHADOWED] += 1
        else:
            self.add_items(mode, figures.items)
            if why := figures.unmeasured:
                self._counts[names.RUN_UNMEASURED + why] += 1

    def add_items(self, mode: str, items: dict[str, float]) -> None:
        if run := self._runs.get(mode):
            for unit, count in items.items():
                if unit in run.items or len(run.items) < _MOST_UNITS:
                    run.items[unit] = run.items.get(unit, 0) + count

    def take(self, *, brief: bool = False) -> Attributes:
        self.untold = None
        attributes: Attributes = {names.FORMAT: names.FORMAT_VERSION}
        if self._rows:
            attributes[names.STEP_BLOCKS], self._rows = self._blocks(self._rows), []
        if self.segments:
            attributes[names.RUN_SEGMENTS] = list(self.segments)
        if run := self._runs.get("train") or next(iter(self._runs.values()), None):
            attributes[names.RUN_DURATION] = run.end - run.start
            attributes.update({names.RUN_ITEMS + unit: n for unit, n in run.items.items()})
            attributes.update(run.warm_up)
        for summary in self.summaries if brief else self.summaries + self.long_summaries:
            attributes.update(summary())
        return {**attributes, **self._counts, **self.notes}

    def _blocks(self, rows: Sequence[dict[str, Any]]) -> list[str]:
        columns = zip(*(row.values() for row in rows), strict=True)
        text = step_table.encode(dict(zip(rows[0], columns, strict=True)))
        if len(text) <= self._block_bytes or len(rows) == 1:
            return [text.decode()]
        each = max(len(rows) * self._block_bytes * 7 // 8 // len(text), 1)
        return [b for at in range(0, len(rows), each) for b in self._blocks(rows[at : at + each])]


def _row(
    number: int, figures: Figures, host: Mapping[str, float], *, is_measured: bool
) -> dict[str, Any]:
    whole = sum(figures.spent.values())
    times = {
        **figures.spent,
        **host,
        "preparing": figures.preparing,
        "first_batch": figures.first_batch,
        "rollout_wait": figures.rollout_wait,
        "device_idle": figures.device_idle or 0.0,
    }
    if not is_measured:
        times = dict.fromkeys(times, 0.0) | {"paused": times["paused"]}
    times["unknown"] = 0.0 if is_measured else whole - times["paused"]
    times["gap"] = whole - figures.duration
    return {
        "step": number,
        **{name: step_table.ticks(seconds) for name, seconds in times.items()},
        **{unit: round(min(figures.items.get(unit, 0), 2**53)) for unit in step_table.ITEMS},
        "unmeasured": int(not is_measured),
        "on_device": int(figures.on_device and is_measured),
        "group": figures.anchor[0],
        "sequence": figures.anchor[1],
    }
