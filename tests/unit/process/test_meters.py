import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View

from torch_otel.model import names
from torch_otel.process import sdk_internals
from torch_otel.process.metrics import meters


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


def test_durations_far_apart_land_in_different_buckets():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    for metric in (names.COLLECTIVE_DURATION, names.STEP_DURATION, names.PHASE_DURATION):
        meters.of(provider).record(metric, [1e-4, 1e-2, 1, 60], {})
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [max(metric.data.data_points[0].bucket_counts) for metric in found] == [1, 1, 1]


def test_an_unknown_sdk_version_gets_only_public_calls(monkeypatch):
    monkeypatch.setattr("opentelemetry.sdk.version.__version__", "2.0.0")
    monkeypatch.setattr(sdk_internals, "_find_series", lambda *args: pytest.fail("private"))
    reader = InMemoryMetricReader()
    histogram = MeterProvider([reader], shutdown_on_exit=False).get_meter("t").create_histogram("h")
    sdk_internals.record_many(histogram, [1.0, 2.0, 3.0], {})
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert (metric.data.data_points[0].count, metric.data.data_points[0].sum) == (3, 6)
