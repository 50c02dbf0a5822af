"""Instruments the test's own process, with providers of its own."""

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


class Recording:
    def __init__(self, provider_options=None, **settings):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.provider = TracerProvider(shutdown_on_exit=False, **provider_options or {})
        self.provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self.tracer = self.provider.get_tracer("user")
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        PyTorchInstrumentor().instrument(
            tracer_provider=self.provider, meter_provider=meters, **settings
        )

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
