"""Our instruments on a meter provider."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from torch_otel import names, sdk_internals
from torch_otel.guard import guarded
from torch_otel.names import Metric
from torch_otel.records import Attributes
from torch_otel.totals import Point
from torch_otel.version import __version__


class Meters:
    """An observable instrument can't be removed, so each provider has one set, with a source."""

    def __init__(self, provider: MeterProvider) -> None:
        self.source: Callable[[], Iterable[Point] | None] = tuple
        self._observations: dict[Metric, list[Observation]] = {}
        self._instruments: dict[Metric, Any] = {}
        meter = provider.get_meter(names.SCOPE, __version__)
        observable: dict[str, Callable[..., object]] = {
            "counter": meter.create_observable_counter,
            "up-down counter": meter.create_observable_up_down_counter,
            "gauge": meter.create_observable_gauge,
        }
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

    def record(self, metric: Metric, values: Sequence[float], attributes: Attributes) -> None:
        sdk_internals.record_many(self._instruments[metric], values, attributes)

    def forget(self) -> None:
        self.source, self._observations = tuple, {}
        sdk_internals.forget_points(self._instruments.values())

    def _observe(self, metric: Metric, options: CallbackOptions) -> list[Observation]:
        if metric is self._first:  # the SDK calls back in the order of creation
            self._observations = self._collect() or {}
        return self._observations.get(metric, [])

    @guarded
    def _collect(self) -> dict[Metric, list[Observation]]:
        observations = defaultdict(list)
        for metric, value, attributes in self.source() or ():
            observations[metric].append(Observation(value, attributes))
        return observations


_by_provider: WeakKeyDictionary[MeterProvider, Meters] = WeakKeyDictionary()


def of(provider: MeterProvider) -> Meters:
    if provider not in _by_provider:
        _by_provider[provider] = Meters(provider)
    return _by_provider[provider]


def forget_all() -> None:
    for meters in list(_by_provider.values()):
        meters.forget()
