"""The figures of every step, which ride on the next span that is exported."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch_otel.model import limits, names
from torch_otel.model.records import Attributes
from torch_otel.process.steps.measuring import Figures

_MOST_ROWS = 128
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


class History:
    """Lets a report see every step, and not only the traced ones. Only our thread uses it."""

    def __init__(self) -> None:
        self.notes: Attributes = {}
        self.untold: tuple[float, float] | None = None
        """The start and end of the steps that no span has carried yet."""
        self.summaries: list[Callable[[], Attributes]] = []
        """Each gives more attributes that describe the run so far."""
        self.long_summaries: list[Callable[[], Attributes]] = []
        """The same, but left out of a brief account."""
        self._without_rows: dict[str, int] = {}
        self._rows: deque[tuple[int, Figures, dict[str, float]]] = deque(maxlen=_MOST_ROWS)
        self._runs: dict[str, _Run] = {}
        """By mode."""

    def add_step(self, number: int, mode: str, figures: Figures, *, shadowed: bool) -> None:
        self._runs.setdefault(mode, _Run(figures.start)).add_step(figures)
        self.untold = self.untold[0] if self.untold else figures.start, figures.end
        if shadowed:
            self._without_rows[names.RUN_SHADOWED] = (
                self._without_rows.get(names.RUN_SHADOWED, 0) + 1
            )
        else:
            self.add_items(mode, figures.items)
            if figures.parts:
                self._rows.append((number, figures, figures.parts))
            elif why := figures.unmeasured:
                name = names.RUN_UNMEASURED + why
                self._without_rows[name] = self._without_rows.get(name, 0) + 1

    def add_items(self, mode: str, items: dict[str, float]) -> None:
        if run := self._runs.get(mode):
            for unit, count in items.items():
                if unit in run.items or len(run.items) < _MOST_UNITS:
                    run.items[unit] = run.items.get(unit, 0) + count

    def take(self, *, brief: bool = False) -> Attributes:
        self.untold = None
        attributes = self._columns() if self._rows else {}
        self._rows.clear()
        if run := self._runs.get("train") or next(iter(self._runs.values()), None):
            attributes[names.RUN_DURATION] = run.end - run.start
            attributes.update({names.RUN_ITEMS + unit: n for unit, n in run.items.items()})
            attributes.update(run.warm_up)
        for summary in self.summaries if brief else self.summaries + self.long_summaries:
            attributes.update(summary())
        return {**attributes, **self._without_rows, **self.notes}

    def _columns(self) -> Attributes:
        numbers, figures, parts = zip(*self._rows, strict=True)
        times = {
            names.HISTORY + "duration": [each.duration for each in figures],
            names.HISTORY + "gap": [each.gap or 0.0 for each in figures],
            names.HISTORY + "exposed": [each.exposed or 0.0 for each in figures],
        }
        for activity in (*names.CAUSES, *names.HISTORY_PAUSES):
            times[names.HISTORY + activity] = [each[activity] for each in parts]
        if any(graph := [each[names.GRAPH_PHASE] for each in parts]):
            times[names.HISTORY_GRAPH] = graph
        if any(preparing := [each.preparing for each in figures]):
            times[names.HISTORY_PREPARING] = preparing
        if any(first_batch := [each.first_batch for each in figures]):
            times[names.HISTORY_FIRST_BATCH] = first_batch
        if any(each.on_device for each in figures):
            times[names.HISTORY_DEVICE_IDLE] = [each.device_idle or 0.0 for each in figures]
        return {
            names.HISTORY + "step": list(numbers),
            **{name: [round(seconds, 5) for seconds in column] for name, column in times.items()},
            names.HISTORY_GROUP: [each.anchor[0] for each in figures],
            names.HISTORY_SEQUENCE: [each.anchor[1] for each in figures],
        }
