"""Instruments the test's own process, with providers of its own."""

import itertools

from opentelemetry.instrumentation.pytorch import PyTorchInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import torch_otel
from tests.support.telemetry import Telemetry
from torch_otel.export import otlp_json
from torch_otel.lifecycle import session


class HandClock:
    """It stands still but for `spend`, and a tick at each reading so that no two are equal."""

    def __init__(self):
        self._ticks, self._spent = itertools.count(), 1000.0

    def now(self):
        return self._spent + next(self._ticks) * 1e-7

    def wall_ns(self):
        return 1_800_000_000 * 10**9 + int(self.now() * 1e9)

    def spend(self, seconds):
        self._spent += seconds


class Recording:
    """Time passes only through `spend`, unless it is given another `clock`."""

    def __init__(self, provider_options=None, clock=None, **settings):
        self.clock = clock or HandClock()
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.provider = TracerProvider(shutdown_on_exit=False, **provider_options or {})
        self.provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self.tracer = self.provider.get_tracer("user")
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        PyTorchInstrumentor().instrument(
            tracer_provider=self.provider, meter_provider=meters, clock=self.clock, **settings
        )

    def spend(self, seconds):
        self.clock.spend(seconds)

    @property
    def recorder(self):
        return session.current.runtime.recorder

    @property
    def threads(self):
        return session.current.runtime.threads

    def exported(self):
        """What has reached the exporters, with no help from the test."""
        documents = [otlp_json.encode_spans(self._exporter.get_finished_spans())]
        if metrics := self._reader.get_metrics_data():
            documents.append(otlp_json.encode_metrics(metrics))
        return Telemetry(("", document) for document in documents)

    def flush(self):
        assert torch_otel.flush()
        return self.exported()

    def finish(self):
        torch_otel.uninstrument()
        self.provider.force_flush()
        return self.exported()
