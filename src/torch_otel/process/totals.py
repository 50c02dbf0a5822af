"""Running totals over every call and step, traced or not. Only the pump writes them."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.names import Metric
from torch_otel.model.records import Attributes, Collective
from torch_otel.process.figures import Figures

Labels = tuple[tuple[str, Any], ...]
Point = tuple[Metric, float, Attributes]

MOST_GROUP_LABELS = 16
_MOST_UNITS = 16
_MOST_UNFINISHED = 20_000


@dataclass(slots=True)
class _Series:
    labels: Attributes
    calls: int = 0
    size: int = 0
    errors: int = 0
    durations: list[float] = field(default_factory=list)


class Totals:
    def __init__(self) -> None:
        self.unfinished: list[Collective] = []
        self._series: dict[tuple[str, str, str], _Series] = {}
        self._group_labels: set[str] = set()
        self._units: set[str] = set()
        self._sums: dict[tuple[Metric, Labels], float] = defaultdict(int)
        self._gauges: dict[tuple[Metric, Labels], float] = {}
        self._values: dict[tuple[Metric, Labels], list[float]] = defaultdict(list)
        self._busy: deque[float] = deque(maxlen=20)

    def add_calls(self, calls: list[Collective]) -> None:
        known = self._series.get
        for call in calls:
            series = known((call.name, call.group.label, call.origin)) or self._series_of(call)
            series.calls += 1
            series.size += call.size
            if call.end and call.timing == "completion" and call.failure is None:
                series.durations.append(call.end - call.start)
            else:
                self.unfinished.append(call)

    def settle(self) -> list[Collective]:
        """Count the calls that have ended since they were added, and return them."""
        ended, waiting = [], []
        for call in self.unfinished:
            if not call.end or call.device_pending:
                waiting.append(call)
                continue
            ended.append(call)
            if call.failure:
                self._series_of(call).errors += 1
            elif call.timing != "launch":
                start, end = call.bounds()
                self._series_of(call).durations.append(end - start)
        if len(waiting) > _MOST_UNFINISHED:
            guard.dropped["records"] += len(waiting) - _MOST_UNFINISHED
        self.unfinished = waiting[-_MOST_UNFINISHED:]
        return ended

    def add_step(self, mode: str, figures: Figures) -> None:
        labels = _mode_labels(mode)
        self._values[names.STEP_DURATION, labels].append(figures.duration)
        if figures.gap is not None:
            self._values[names.GAP_DURATION, labels].append(figures.gap)
        for phase, seconds in figures.phases.items():
            self._values[names.PHASE_DURATION, (*labels, (names.STEP_PHASE, phase))].append(seconds)
        self._sums[names.GC_TIME, labels] += figures.gc
        if figures.own is not None:
            self._sums[names.COMMUNICATION_TIME, labels] += figures.communication or 0.0
            self._sums[names.EXPOSED_TIME, labels] += figures.exposed or 0.0
            if mode == "train":
                self._busy.append(sum(figures.own.values()))
        self.add_items(mode, figures.items)
        self._set_rates(names.THROUGHPUT, mode, figures.items, figures.duration)

    def add_items(self, mode: str, items: dict[str, float]) -> None:
        for unit, count in items.items():
            self._sums[names.ITEMS, self._item_labels(mode, unit)] += count

    def add_epoch(self, mode: str, items: dict[str, float], seconds: float) -> None:
        self._set_rates(names.EPOCH_RATE, mode, items, seconds)

    @property
    def unrecorded(self) -> int:
        """Values that wait for their histograms."""
        calls = sum([len(series.durations) for series in self._series.values()])
        return calls + sum(map(len, self._values.values()))

    def take_histogram_values(self) -> Iterator[tuple[Metric, list[float], Attributes]]:
        for series in self._series.values():
            if series.durations:
                values, series.durations = series.durations, []
                yield names.COLLECTIVE_DURATION, values, series.labels
        while self._values:
            (metric, labels), values = self._values.popitem()
            yield metric, values, dict(labels)

    def points(self) -> Iterator[Point]:
        for series in list(self._series.values()):
            yield names.COLLECTIVE_CALLS, series.calls, series.labels
            yield names.COLLECTIVE_IO, series.size, series.labels
            yield names.COLLECTIVE_ERRORS, series.errors, series.labels
        for (metric, labels), value in (*self._sums.copy().items(), *self._gauges.copy().items()):
            yield metric, value, dict(labels)
        if len(busy := self._busy.copy()) >= 5:
            yield names.BUSY_DURATION, statistics.median(busy), {}

    def group_label(self, label: str) -> str:
        return _admit(self._group_labels, label, MOST_GROUP_LABELS)

    def _series_of(self, call: Collective) -> _Series:
        key = call.name, self.group_label(call.group.label), call.origin
        if key not in self._series:
            labels = zip((names.OPERATION, names.GROUP, names.ORIGIN), key, strict=True)
            self._series[key] = _Series(dict(labels))
        return self._series[key]

    def _set_rates(
        self, metric: Metric, mode: str, items: dict[str, float], seconds: float
    ) -> None:
        for unit, count in items.items() if seconds > 0 else ():
            self._gauges[metric, self._item_labels(mode, unit)] = count / seconds

    def _item_labels(self, mode: str, unit: str) -> Labels:
        return (*_mode_labels(mode), (names.STEP_ITEM, _admit(self._units, unit, _MOST_UNITS)))


def _mode_labels(mode: str) -> Labels:
    return () if mode == "train" else ((names.STEP_MODE, mode),)


def _admit(known: set[str], label: str, most: int) -> str:
    if len(known) < most:
        known.add(label)
    return label if label in known else "other"
