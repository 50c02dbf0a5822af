"""Exports findings where the `OTEL_EXPORTER_OTLP_*` settings say, on threads that nothing waits for."""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import export

from torch_otel.export import otlp
from torch_otel.live import signals
from torch_otel.live.tracker import Change
from torch_otel.model import names
from torch_otel.model.names import Metric
from torch_otel.process import sdk_internals
from torch_otel.process.metrics.series import Point

_METRICS_EVERY_S = 15.0
_TIMEOUT_S = 5
_MOST_WAITING = 4096

Series = tuple[Metric, tuple[tuple[str, Any], ...]]


def is_wanted(signal: str) -> bool:
    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower()
    return bool(otlp.endpoint(signal)) and chosen != "none"


class Publisher:
    """One thread may call it. Each signal has a thread of its own, as a backend may take only one."""

    def __init__(self) -> None:
        # A lone Jaeger refuses metrics and logs, and we say so once ourselves.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)
        self._spans: deque[tuple[Any, Callable[[], object]]] = deque(maxlen=_MOST_WAITING)
        self._events: deque[Change] = deque(maxlen=_MOST_WAITING)
        self._runs: dict[str, tuple[str | None, dict[Series, float]]] = {}
        self._began_ns = time.time_ns()
        senders = {
            "traces": self._send_spans,
            "logs": self._send_events,
            "metrics": self._send_points,
        }
        self._loops = {name: _Loop(name, send) for name, send in senders.items() if is_wanted(name)}
        self._logger = functools.lru_cache(maxsize=64)(self._new_logger)

    def tell(self, change: Change, on_sent: Callable[[], object] = lambda: None) -> None:
        if "traces" in self._loops:
            self._spans.append((signals.span(change, time.time_ns()), on_sent))
        else:
            on_sent()
        self._events.append(change)
        self._wake("traces", "logs")

    def show(self, key: str, service: str | None, points: Iterable[Point]) -> None:
        """One run's. A finding's series that is no longer given goes to 0, and a counter never falls."""
        before = self._runs.get(key, (None, {}))[1]
        now = {series: value * (series[0] is names.WASTED) for series, value in before.items()}
        for metric, value, labels in points:
            series = metric, tuple(labels.items())
            now[series] = max(now.get(series, 0), value)
        self._runs[key] = service, now
        if any(s[0] is names.FINDING_ACTIVE and before.get(s) != value for s, value in now.items()):
            self._wake("metrics")

    def forget(self, key: str) -> None:
        self._runs.pop(key, None)

    def flush(self, seconds: float) -> None:
        self._wake(*self._loops)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not all(
            loop.is_idle for loop in self._loops.values()
        ):
            time.sleep(0.02)

    def _wake(self, *signal_names: str) -> None:
        for name in self._loops.keys() & signal_names:
            self._loops[name].wake()

    def _send_spans(self, exporter: Any) -> bool:
        while self._spans:
            span, on_sent = self._spans[0]
            if exporter.export([span]).name != "SUCCESS":
                return False
            self._spans.popleft()
            on_sent()
        return True

    def _send_events(self, exporter: Any) -> bool:
        while self._events:
            change = self._events.popleft()
            span = trace.NonRecordingSpan(signals.span(change, 0).context)
            is_open = change.state == "open"
            self._logger(exporter, change.job["service"]).emit(
                timestamp=time.time_ns(),
                context=trace.set_span_in_context(span, Context()),
                severity_number=sdk_internals.logs_module("").SeverityNumber[
                    "WARN" if is_open else "INFO"
                ],
                body=change.finding["summary"],
                attributes=signals.attributes(change),
                event_name=names.FINDING_EVENT,
            )
        return True

    @staticmethod
    def _new_logger(exporter: Any, service: str | None) -> Any:
        provider = sdk_internals.logs_module(".sdk").LoggerProvider(
            signals.resource(service), shutdown_on_exit=False
        )
        processor = sdk_internals.logs_module(".sdk", ".export").SimpleLogRecordProcessor(exporter)
        provider.add_log_record_processor(processor)
        return provider.get_logger(signals.SCOPE.name, signals.SCOPE.version)

    def _send_points(self, exporter: Any) -> bool:
        by_service: dict[str | None, dict[Metric, list[export.NumberDataPoint]]] = {}
        for service, values in self._runs.copy().values():
            for (metric, labels), value in values.items():
                point = export.NumberDataPoint(dict(labels), self._began_ns, time.time_ns(), value)
                by_service.setdefault(service, defaultdict(list))[metric].append(point)
        resources = [
            export.ResourceMetrics(
                signals.resource(service),
                [
                    export.ScopeMetrics(
                        signals.SCOPE, [_metric(*each) for each in metrics.items()], ""
                    )
                ],
                "",
            )
            for service, metrics in by_service.items()
        ]
        return not resources or exporter.export(export.MetricsData(resources)).name == "SUCCESS"


def _metric(metric: Metric, points: list[export.NumberDataPoint]) -> export.Metric:
    data: export.Sum | export.Gauge = export.Gauge(points)
    if metric.kind == "counter":
        data = export.Sum(points, export.AggregationTemporality.CUMULATIVE, is_monotonic=True)
    return export.Metric(metric.name, metric.description, metric.unit, data)


class _Loop:
    """Sends when it is woken, and every so often, which also retries."""

    def __init__(self, signal: str, send: Callable[[Any], bool]) -> None:
        self._signal, self._send = signal, send
        self._woken = threading.Event()
        self._asked = self._done = 0
        threading.Thread(target=self._run, name=f"torch-otel-{signal}", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return self._done >= self._asked

    def wake(self) -> None:
        self._asked += 1
        self._woken.set()

    def _run(self) -> None:
        exporter, has_complained = None, False
        while True:
            self._woken.wait(_METRICS_EVERY_S)
            self._woken.clear()
            asked, why = self._asked, ""
            try:
                exporter = exporter or otlp.stock_exporter(self._signal, timeout=_TIMEOUT_S)
                has_sent = self._send(exporter)
            except Exception as error:  # or no later finding would be told
                has_sent, why = False, f" ({error!r})"
            if not (has_sent or has_complained):
                has_complained, where = True, otlp.printable_endpoint(self._signal)
                print(
                    f"torch-otel: {where} did not take the findings' {self._signal}{why}",
                    file=sys.stderr,
                )
            self._done = asked
