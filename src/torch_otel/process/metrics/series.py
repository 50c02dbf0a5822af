"""Running totals over every call and step, traced or not."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.limits import admit
from torch_otel.model.names import Metric
from torch_otel.model.records import Attributes, Group, Measured
from torch_otel.process.metrics.call_totals import CallTotals, Tally
from torch_otel.process.steps.measuring import Batch

Labels = tuple[tuple[str, Any], ...]
Point = tuple[Metric, float, Attributes]

MOST_GROUP_LABELS = 16
_MOST_UNITS = 16
_MOST_PHASES = 12
_MOST_GAUGES = 64
_MOST_GAUGE_POINTS = 16
_BUSY_STEPS = 20
_SUMMED = {
    names.GC_TIME: attrgetter("gc"),
    names.COMMUNICATION_TIME: attrgetter("communication"),
    names.EXPOSED_TIME: attrgetter("exposed"),
    names.DEVICE_IDLE_TIME: attrgetter("device_idle"),
}


class Totals:
    """Only our thread writes them. The SDK's reader may call `points` from its own."""

    def __init__(self) -> None:
        self.measured: dict[Metric, dict[Labels, Measured]] = {}
        """The gauges that instrumentors set."""
        self.by_group = CallTotals()
        self.traced_steps: list[tuple[float, Attributes, tuple[int, int]]] = []
        """They wait for the step histogram, in which they become exemplars."""
        self.counts_for_job = True
        """False on a rank whose samples another rank counts too."""
        self.stage: int | None = None
        """In a pipeline, the first that this rank runs."""
        self._phases = {*names.PHASES, names.GRAPH_PHASE}
        self._series: dict[tuple[str, str, str], Tally] = defaultdict(Tally)
        self._group_labels: set[str] = set()
        self._units: set[str] = set()
        self._sums: dict[tuple[Metric, Labels], float] = defaultdict(int)
        self._gauges: dict[tuple[Metric, Labels], float] = {}
        self._values: dict[tuple[Metric, Labels], list[float]] = defaultdict(list)
        self._busy: deque[float] = deque(maxlen=_BUSY_STEPS)

    def add_calls(self, operation: str, group: Group, origin: str, more: Tally) -> None:
        self._series[operation, self.group_label(group.label), origin].add(more)
        self.by_group.add(operation, group.name, origin, more)

    def add_steps(self, batch: Batch, lane: tuple[int, int] | None = None) -> None:
        """`lane` has the ids of a lone step's span, if it is traced."""
        mode, steps, labels = batch.mode, batch.steps, _mode_labels(batch.mode)
        if lane:
            self.traced_steps.append((steps[0].duration, dict(labels), lane))
        else:
            self._values[names.STEP_DURATION, labels] += [each.duration for each in steps]
        if gaps := [each.gap for each in steps if each.gap is not None]:
            self._values[names.GAP_DURATION, labels] += gaps
        for phases, alike in groupby(steps, attrgetter("phase_names")):
            columns = zip(*[each.phases for each in alike], strict=True)
            for phase, seconds in zip(phases, columns, strict=True):
                label = names.STEP_PHASE, admit(self._phases, phase, _MOST_PHASES)
                self._values[names.PHASE_DURATION, (*labels, label)] += seconds
        for metric, figure in _SUMMED.items():
            if figure(steps[0]) is not None:
                self._sums[metric, labels] += sum(map(figure, steps))
        if batch.is_measured and mode == "train":
            own = (s[-_BUSY_STEPS:] for part, s in batch.spent.items() if part not in names.PAUSES)
            self._busy += map(sum, zip(*own, strict=True))
        self.add_items(mode, batch.items)
        self._set_rates(names.THROUGHPUT, mode, steps[-1].items, steps[-1].duration)

    def add_items(self, mode: str, items: dict[str, float]) -> None:
        for unit, count in items.items():
            labels = self._item_labels(mode, unit)
            self._sums[names.ITEMS, labels] += count
            if self.counts_for_job:
                self._sums[names.JOB_ITEMS, labels] += count

    def add_measured(self, record: Measured) -> None:
        metric, labels = record.metric, tuple(record.labels.items())
        if metric.kind == "histogram":
            self._values[metric, labels].append(record.value)
            return
        if metric in self.measured or len(self.measured) < _MOST_GAUGES:
            points = self.measured.setdefault(metric, {})
            if labels in points or len(points) < _MOST_GAUGE_POINTS:
                points[labels] = record
                return
        guard.dropped["series"] += 1

    def add_compilation(self, seconds: float) -> None:
        self._sums[names.COMPILE_CALLS, ()] += 1
        self._sums[names.COMPILE_TIME, ()] += seconds

    def add_epoch(self, mode: str, items: dict[str, float], seconds: float) -> None:
        self._set_rates(names.EPOCH_RATE, mode, items, seconds)

    @property
    def unrecorded(self) -> int:
        """Values that wait for their histograms."""
        calls = sum([len(series.durations) for series in self._series.values()])
        return calls + sum(map(len, self._values.values()))

    def take_histogram_values(self) -> Iterator[tuple[Metric, list[float], Attributes]]:
        for key, series in self._series.items():
            if series.durations:
                values, series.durations = series.durations, []
                yield names.COLLECTIVE_DURATION, values, _call_labels(key)
        while self._values:
            (metric, labels), values = self._values.popitem()
            yield metric, values, dict(labels)

    def points(self, now: float) -> Iterator[Point]:
        for key, series in self._series.copy().items():
            of_calls = _call_labels(key)
            yield names.COLLECTIVE_CALLS, series.calls, of_calls
            yield names.COLLECTIVE_IO, series.size, of_calls
            yield names.COLLECTIVE_ERRORS, series.errors, of_calls
        for (metric, labels), value in (*self._sums.copy().items(), *self._gauges.copy().items()):
            yield metric, value, dict(labels)
        for metric, points in self.measured.copy().items():
            for record in list(points.values()):
                if now < record.stale_at:
                    yield metric, record.value, dict(record.labels)
        if len(busy := self._busy.copy()) >= 5:
            stage = {} if self.stage is None else {names.STAGE: self.stage}
            yield names.BUSY_DURATION, statistics.median(busy), stage

    def group_label(self, label: str) -> str:
        return admit(self._group_labels, label, MOST_GROUP_LABELS)

    def _set_rates(
        self, metric: Metric, mode: str, items: dict[str, float], seconds: float
    ) -> None:
        for unit, count in items.items() if seconds > 0 else ():
            self._gauges[metric, self._item_labels(mode, unit)] = count / seconds

    def _item_labels(self, mode: str, unit: str) -> Labels:
        return (*_mode_labels(mode), (names.STEP_ITEM, admit(self._units, unit, _MOST_UNITS)))


def _call_labels(key: tuple[str, str, str]) -> Attributes:
    return dict(zip((names.OPERATION, names.GROUP, names.ORIGIN), key, strict=True))


def _mode_labels(mode: str) -> Labels:
    return () if mode == "train" else ((names.STEP_MODE, mode),)
