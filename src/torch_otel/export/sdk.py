"""Sets up the SDK for a signal that has no provider. It starts no thread until it must."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator

from torch_otel.capture.guard import guarded, warn_once
from torch_otel.export import files, otlp, sending
from torch_otel.model.settings import Settings
from torch_otel.process import sdk_internals

FILE, OTLP = "torch_otel_file", "torch_otel_otlp"
_processors: list[_LazyProcessor] = []
_own_meter_provider: MeterProvider | None = None
_awake = False


def exporter_names(signal: str) -> list[str]:
    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower().split(",")
    named = [OTLP if name == "otlp" else name for name in map(str.strip, chosen) if name]
    return [name for name in named or [OTLP if otlp.endpoint(signal) else FILE] if name != "none"]


@guarded
def set_up(settings: Settings) -> None:
    global _own_meter_provider
    files.configure(settings)
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        provider = _TracerProvider(resource=_resource(), id_generator=SystemIds())
        for exporter in _exporters("traces"):
            _processors.append(_LazyProcessor(exporter))
            provider.add_span_processor(_processors[-1])
        trace.set_tracer_provider(provider)
    if not sdk_internals.has_meter_provider():
        # With no interval a reader has no thread. Our own collects instead, once it is awake.
        readers = [
            each
            if isinstance(each, MetricReader)
            else PeriodicExportingMetricReader(each, math.inf)
            for each in _exporters("metrics")
        ]
        _own_meter_provider = MeterProvider(readers, _resource())
        metrics.set_meter_provider(_own_meter_provider)
        atexit.register(_collect_users_metrics)


def wake() -> None:
    global _awake
    _awake = True
    sending.start()
    for processor in _processors:
        processor.start()


@guarded
def _collect_users_metrics() -> None:
    if _own_meter_provider and not _awake:
        _own_meter_provider.force_flush()


def metrics_interval() -> float | None:
    """Seconds between collections, if they are ours to make."""
    if _own_meter_provider is None:
        return None
    try:
        return max(float(os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "")) / 1000, 0.1)
    except ValueError:
        return 60.0


def writes_metric_files() -> bool:
    chosen = _own_meter_provider is not None or "OTEL_METRICS_EXPORTER" in os.environ
    return chosen and FILE in exporter_names("metrics")


def describe(provider: Any, run_id: str) -> str | None:
    """Where telemetry goes, the service and the run id, in one line."""
    if not hasattr(provider, "resource"):
        return None
    chosen = exporter_names("traces") if _processors or "OTEL_TRACES_EXPORTER" in os.environ else []
    known = {
        FILE: str(files.run_folder(run_id)),
        OTLP: f"OTLP at {otlp.printable_endpoint('traces')}",
    }
    where = " and ".join(known.get(name, name) for name in chosen) or "the configured provider"
    service = provider.resource.attributes.get("service.name")
    line = f"torch-otel: telemetry goes to {where} (service {service}, run {run_id})"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _exporters(signal: str) -> list[Any]:
    exporters = []
    for name in exporter_names(signal):
        if found := tuple(entry_points(group=f"opentelemetry_{signal}_exporter", name=name)):
            exporters.append(found[0].load()())
        else:
            warn_once(f"OTEL_{signal.upper()}_EXPORTER names {name!r}, which is not installed")
    return exporters


def _resource() -> Resource:
    resource = Resource.create()
    if not str(resource.attributes.get("service.name")).startswith("unknown_service"):
        return resource
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return resource.merge(
        Resource({"service.name": name if name not in ("", "-c", "-") else "python"})
    )


class SystemIds(IdGenerator):
    """For the job's own spans. The SDK's ids would take draws from the job's `random`."""

    def generate_span_id(self) -> int:
        return int.from_bytes(os.urandom(8), "big") or 1

    def generate_trace_id(self) -> int:
        return int.from_bytes(os.urandom(16), "big") or 1


class _TracerProvider(TracerProvider):
    get_tracer = sdk_internals.quietly(TracerProvider.get_tracer)


class _LazyProcessor(SpanProcessor):
    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self._batcher: BatchSpanProcessor | None = None
        self._starting = threading.Lock()

    def start(self) -> BatchSpanProcessor:
        if self._batcher is None:
            with self._starting:
                self._batcher = self._batcher or BatchSpanProcessor(self._exporter)
        return self._batcher

    def on_end(self, span: ReadableSpan) -> None:
        self.start().on_end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._batcher is None or bool(self._batcher.force_flush(timeout_millis))

    def shutdown(self) -> None:
        if self._batcher is not None:
            self._batcher.shutdown()  # type: ignore[no-untyped-call,unused-ignore]
