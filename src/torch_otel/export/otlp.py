"""The stock OTLP exporters, each behind a queue, so that a sick collector never holds up the job."""

from __future__ import annotations

import importlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, MetricsData
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from torch_otel.capture import guard
from torch_otel.export import other_spans
from torch_otel.export.sending import Sender
from torch_otel.model import settings
from torch_otel.process import sdk_internals

_THREAD = "torch-otel-otlp"
_MOST_SPANS_QUEUED = 2048
_MOST_SPANS_SENT = 512
_SPANS_IN_A_PROBE = 32


def endpoint(signal: str) -> str | None:
    return setting(signal, "ENDPOINT")


def protocol(signal: str) -> str:
    """gRPC, like the launcher, unless the setting or the endpoint says HTTP."""
    address = endpoint(signal) or ""
    looks_like_http = ":4318" in address or "/v1/" in address
    chosen = (setting(signal, "PROTOCOL") or ("http" if looks_like_http else "grpc")).lower()
    if chosen not in ("grpc", "http", "http/protobuf"):
        guard.warn_once(f"the OTLP protocol {chosen!r} is not supported, so http/protobuf is used")
    return "grpc" if chosen == "grpc" else "http/protobuf"


def printable_endpoint(signal: str) -> str:
    """Without any password or query that it holds."""
    address = endpoint(signal) or f"localhost:{4317 if protocol(signal) == 'grpc' else 4318}"
    parts = urlsplit(address if "//" in address else f"//{address}")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().lstrip("/")


def stock_exporter(signal: str, **options: Any) -> Any:
    transport = protocol(signal).partition("/")[0]
    if signal == "logs":
        logs = sdk_internals.logs_module(f".exporter.otlp.proto.{transport}", name="log_exporter")
        return logs.OTLPLogExporter(**options)
    module, name = {
        "traces": ("trace_exporter", "OTLPSpanExporter"),
        "metrics": ("metric_exporter", "OTLPMetricExporter"),
    }[signal]
    package = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}")
    return getattr(package, name)(**options)


class _OtlpSender(Sender):
    thread_name = _THREAD

    def __init__(self, signal: str, most_queued: int) -> None:
        self.exporter = stock_exporter(signal)
        self._signal, self._most_queued = signal, most_queued
        super().__init__()

    def forked(self) -> None:
        # A connection can't be shared with the parent, nor closed.
        self._inherited, self.exporter = self.exporter, stock_exporter(self._signal)
        super().forked()

    def batch_size(self) -> int:
        spans = _SPANS_IN_A_PROBE if self.failing else _MOST_SPANS_SENT
        return spans if self._signal == "traces" else 1

    def send(self, batch: list[Any]) -> bool:
        result = self.exporter.export(batch if self._signal == "traces" else batch[0])
        if result.name != "SUCCESS":
            self._count_dropped(len(batch))
        return bool(result.name == "SUCCESS")

    def trim(self) -> None:
        room = max(self._most_queued // 8, 1) if self.failing else self._most_queued * 8
        while len(self.queue) > room:
            self.queue.popleft()
            self._count_dropped(1)

    def _count_dropped(self, count: int) -> None:
        guard.dropped["spans" if self._signal == "traces" else "metric_exports"] += count


class DetachedSpanExporter(SpanExporter):
    """Queues spans for a thread of its own. The caller waits half a second at most."""

    def __init__(self) -> None:
        self._sender = _OtlpSender("traces", _MOST_SPANS_QUEUED)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._sender.put(other_spans.scrubbed(spans))
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._sender.drain(timeout_millis / 1000)

    def shutdown(self) -> None:
        self._sender.shut_down()


class DetachedMetricExporter(MetricExporter):
    """Queues metrics for a thread of its own. The caller waits half a second at most."""

    def __init__(self) -> None:
        self._sender = _OtlpSender("metrics", 2)
        super().__init__(*sdk_internals.preferences(self._sender.exporter))

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        self._sender.put([metrics_data])
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True  # the reader calls this after every export; `drain` is what waits

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        self._sender.shut_down()


def takes_no_metrics(complaint: str) -> bool:
    return "metric" in complaint and bool(re.search(r"UNIMPLEMENTED|(?<![\w.:])404\b", complaint))


class RepeatFilter(logging.Filter):
    """Thousands of ranks would each repeat an exporter's complaints for as long as the job runs."""

    _EVERY_S = 600.0

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[object, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        ours, complaint = record.threadName == _THREAD, f"{record.name} {record.getMessage()}"
        if not (ours or settings.LAUNCHER in sys.modules):
            return True  # the user's own exporter
        if takes_no_metrics(complaint):
            guard.warn_once(
                "the OTLP endpoint takes no metrics, as with a lone Jaeger. "
                "Set OTEL_METRICS_EXPORTER=none, or send to a Collector."
            )
            return not (ours or "UNIMPLEMENTED" in complaint)  # a 404 may be a wrong path
        if not ours:
            return True
        if monotonic() - self._last.get(record.msg, -self._EVERY_S) < self._EVERY_S:
            return False
        self._last[record.msg] = monotonic()
        return True


def setting(signal: str, name: str) -> str | None:
    variables = (f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(v, "").strip() for v in variables)), None)
