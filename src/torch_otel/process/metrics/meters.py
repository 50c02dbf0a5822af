"""Our instruments on a meter provider."""

from __future__ import annotations

import functools
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation
from opentelemetry.trace import SpanContext

from torch_otel.capture.guard import guarded
from torch_otel.model import names
from torch_otel.model.names import Metric
from torch_otel.model.records import Attributes
from torch_otel.process import sdk_internals
from torch_otel.process.metrics.series import Labels, Point
from torch_otel.process.text import scrubbing
from torch_otel.version import __version__


class Meters:
    """An observable instrument can't be removed, so each provider has one set, with a source.

    Our thread records the histograms, and the SDK's reader calls for the rest from its own.
    """

    def __init__(self, provider: MeterProvider) -> None:
        self._source: Callable[[], Iterable[Point]] = tuple
        self._earlier: deque[list[Point]] = deque(maxlen=8)
        self._observations: dict[Metric, list[Observation]] = {}
        self._instruments: dict[Metric, Any] = {}
        self._pid = os.getpid()
        meter = provider.get_meter(names.SCOPE, __version__)
        observable: dict[str, Callable[..., object]] = {
            "counter": meter.create_observable_counter,
            "up-down counter": meter.create_observable_up_down_counter,
            "gauge": meter.create_observable_gauge,
        }
        self._meter = meter
        self._first = next(metric for metric in names.METRICS if metric.kind in observable)
        for metric in names.METRICS:
            name, kind, unit, description, buckets = metric
            if kind in observable:
                callbacks = [functools.partial(self._observe, metric)]
                self._instruments[metric] = observable[kind](name, callbacks, unit, description)
            else:
                self._instruments[metric] = meter.create_histogram(
                    name, unit, description, explicit_bucket_boundaries_advisory=buckets
                )

    def follow(self, source: Callable[[], Iterable[Point]]) -> None:
        """The counters of an earlier `instrument()` keep their last values, as its histograms do."""
        self._earlier.append([point for point in self._source() if point[0].kind == "counter"])
        self._source = source

    def define_gauge(self, metric: Metric) -> None:
        """A third party's. Never call this during a collection, when the SDK holds its lock."""
        if metric not in self._instruments:
            callbacks = [functools.partial(self._observe, metric)]
            self._instruments[metric] = self._meter.create_observable_gauge(
                metric.name, callbacks, metric.unit, metric.description
            )

    def record(self, metric: Metric, values: Sequence[float], attributes: Attributes) -> None:
        sdk_internals.record_many(
            self._instruments[metric], values, scrubbing.attributes(attributes)
        )

    def record_traced_step(self, seconds: float, attributes: Attributes, lane: SpanContext) -> None:
        in_lane = trace.set_span_in_context(trace.NonRecordingSpan(lane), Context())
        self._instruments[names.STEP_DURATION].record(
            seconds, scrubbing.attributes(attributes), in_lane
        )

    def forget(self) -> None:
        self._source, self._observations = tuple, {}
        self._earlier.clear()
        sdk_internals.forget_points(self._instruments.values())
        self._pid = os.getpid()

    def _observe(self, metric: Metric, options: CallbackOptions) -> list[Observation]:
        if metric is self._first:  # the SDK calls back in the order of creation
            self._observations = self._collect() or {}
        return self._observations.get(metric, [])

    @guarded
    def _collect(self) -> dict[Metric, list[Observation]]:
        if self._pid != os.getpid():  # the SDK's reader restarts before our fork handler runs
            self.forget()
        sums: dict[tuple[Metric, Labels], float] = defaultdict(int)
        for metric, value, attributes in itertools.chain(*self._earlier, self._source()):
            sums[metric, tuple(attributes.items())] += value
        observations = defaultdict(list)
        for (metric, labels), value in sums.items():
            observations[metric].append(Observation(value, scrubbing.attributes(dict(labels))))
        return observations


_by_provider: WeakKeyDictionary[MeterProvider, Meters] = WeakKeyDictionary()


def of(provider: MeterProvider) -> Meters:
    if provider not in _by_provider:
        _by_provider[provider] = Meters(provider)
    return _by_provider[provider]


def forget_all() -> None:
    for meters in list(_by_provider.values()):
        meters.forget()
