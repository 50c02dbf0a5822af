"""Each use of the SDK's private parts does its job. Where it can, a test first shows the fault without it."""

import atexit
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.metrics import AlwaysOnExemplarFilter, Counter, MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    ConsoleMetricExporter,
    InMemoryMetricReader,
)
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

from torch_otel.capture.patching.patches import Patches
from torch_otel.process import sdk_internals
from torch_otel.process.fork_gate import gate


@pytest.fixture
def patches():
    made = Patches()
    yield made
    made.undo()


@pytest.mark.parametrize(
    "view",
    [None, {"attribute_keys": {"a"}}, {"aggregation": ExponentialBucketHistogramAggregation()}],
    ids=["plain", "filtered", "exponential"],
)
def test_recording_many_points_equals_recording_each(view):
    readers = [InMemoryMetricReader(), InMemoryMetricReader()]
    views = [View(instrument_name="*", **view)] if view else []
    meter = MeterProvider(readers, views=views, shutdown_on_exit=False).get_meter("test")
    each, many, labels = (
        meter.create_histogram("each"),
        meter.create_histogram("many"),
        {"a": 1, "b": "x"},
    )
    values = [float(index**2 % 12_001) for index in range(200, -1, -1)]  # some lie on bounds
    for value in values:
        each.record(value, labels)
    sdk_internals.record_many(many, values[:50], labels)
    sdk_internals.record_many(many, values[50:], labels)
    assert (sdk_internals._find_series(many, labels) is not None) == (view is None)
    for reader in readers:
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        first, second = (vars(metric.data.data_points[0]) for metric in metrics)
        for field in ("count", "sum", "min", "max", "bucket_counts", "positive"):
            assert first.get(field) == second.get(field)


def test_an_unknown_sdk_version_gets_only_public_calls(monkeypatch):
    monkeypatch.setattr("opentelemetry.sdk.version.__version__", "2.0.0")
    monkeypatch.setattr(sdk_internals, "_find_series", lambda *args: pytest.fail("private"))
    reader = InMemoryMetricReader()
    histogram = MeterProvider([reader], shutdown_on_exit=False).get_meter("t").create_histogram("h")
    sdk_internals.record_many(histogram, [1.0, 2.0, 3.0], {})
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert (metric.data.data_points[0].count, metric.data.data_points[0].sum) == (3, 6)


def test_an_instruments_points_can_be_forgotten():
    reader = InMemoryMetricReader()
    histogram = MeterProvider([reader], shutdown_on_exit=False).get_meter("t").create_histogram("h")
    histogram.record(1)
    sdk_internals.forget_points([histogram])
    histogram.record(2)
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert metric.data.data_points[0].sum == 2


def test_getting_a_tracer_leaves_the_warning_filters_alone():
    with warnings.catch_warnings():
        warnings.resetwarnings()
        tracer = sdk_internals.get_tracer(TracerProvider(shutdown_on_exit=False), "name")
        assert warnings.filters == []
    assert tracer.start_span("span").instrumentation_scope.name == "name"


def test_a_tracer_gives_its_limit_and_a_copy_with_another_sampler():
    limits = SpanLimits(max_events=7)
    tracer = TracerProvider(ALWAYS_OFF, span_limits=limits, shutdown_on_exit=False).get_tracer("t")
    forcing = sdk_internals.tracer_with(tracer, sampler=ALWAYS_ON)
    assert [each.start_span("span").is_recording() for each in (tracer, forcing)] == [False, True]
    assert (sdk_internals.sampler_of(tracer), sdk_internals.event_limit(tracer)) == (ALWAYS_OFF, 7)


def test_an_exporters_temporality_is_read():
    wanted = {Counter: AggregationTemporality.DELTA}
    assert (
        sdk_internals.preferences(ConsoleMetricExporter(preferred_temporality=wanted))[0] == wanted
    )


@pytest.mark.parametrize("kind", [TracerProvider, MeterProvider])
def test_a_providers_shutdown_at_exit_is_wrapped(kind, monkeypatch):
    handlers, wrapped = [], []
    monkeypatch.setattr(atexit, "register", lambda handler: handlers.append(handler) or handler)
    monkeypatch.setattr(atexit, "unregister", handlers.remove)
    monkeypatch.setattr("opentelemetry.sdk.metrics._internal.register", atexit.register)
    provider = kind()
    sdk_internals.wrap_shutdown_at_exit(provider, wrapped.append)
    for handler in handlers:
        handler()
    assert wrapped == [provider.shutdown]


def test_the_job_can_set_a_global_provider_after_ours():
    code = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from torch_otel.process import sdk_internals

assert not sdk_internals.has_meter_provider()
for signal, kind, put, get in [
    ("traces", TracerProvider, trace.set_tracer_provider, trace.get_tracer_provider),
    ("metrics", MeterProvider, metrics.set_meter_provider, metrics.get_meter_provider),
]:
    ours, lent, jobs, heard = kind(), kind(), kind(), []
    put(ours)
    assert sdk_internals.lend_global_provider(signal, lambda _: lent, lambda *both: heard.extend(both)) is ours
    assert get() is lent
    put(jobs)
    assert get() is jobs and heard == [lent, jobs]
assert sdk_internals.has_meter_provider()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_exemplars_draw_nothing_from_the_jobs_random_stream(patches):
    provider = MeterProvider(
        [InMemoryMetricReader()], exemplar_filter=AlwaysOnExemplarFilter(), shutdown_on_exit=False
    )
    histogram = provider.get_meter("t").create_histogram("h")
    counter = provider.get_meter("t").create_counter("c")

    def draws():
        before = random.getstate()
        for _ in range(10):
            histogram.record(1), counter.add(1)
        return random.getstate() != before

    assert draws()
    sdk_internals.keep_off_global_random(patches)
    assert not draws()


class SilentAtFirst(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.calls, self.was_called = 0, threading.Event()

    def Export(self, request, context):
        self.calls += 1
        if self.calls == 1:
            context.add_callback((cancelled := threading.Event()).set)
            self.was_called.set()
            cancelled.wait()
        return trace_service_pb2.ExportTraceServiceResponse()


def test_a_fork_cancels_a_grpc_export_which_is_sent_again_and_draws_no_number(patches):
    sdk_internals.keep_grpc_out_of_forks(patches)
    sdk_internals.keep_off_global_random(patches)
    with ThreadPoolExecutor(3) as threads:
        server, collector, drawn = grpc.server(threads), SilentAtFirst(), random.getstate()
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            exporter = OTLPSpanExporter(f"http://127.0.0.1:{port}", timeout=120)
            export = threads.submit(exporter.export, [])
            assert collector.was_called.wait(120)
            gate.before_fork()
            gate.after_fork()
            assert (export.result(), collector.calls) == (SpanExportResult.SUCCESS, 2)
        finally:
            server.stop(0)
    assert random.getstate() == drawn
