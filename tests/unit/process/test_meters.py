from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from torch_otel.model import names
from torch_otel.process.metrics import meters


def test_durations_far_apart_land_in_different_buckets():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    for metric in (names.COLLECTIVE_DURATION, names.STEP_DURATION, names.PHASE_DURATION):
        meters.of(provider).record(metric, [1e-4, 1e-2, 1, 60], {})
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [max(metric.data.data_points[0].bucket_counts) for metric in found] == [1, 1, 1]
