"""Collects metrics in a forked child before our own fork handler runs, as the SDK's reader may."""

import os

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

reader = InMemoryMetricReader()
os.register_at_fork(after_in_child=lambda: print("child has", bool(reader.get_metrics_data())))

from opentelemetry.instrumentation.pytorch import PyTorchInstrumentor  # noqa: E402

import torch_otel  # noqa: E402

PyTorchInstrumentor().instrument(meter_provider=MeterProvider([reader]))
with torch_otel.step():
    pass
torch_otel.flush()
print("parent has", bool(reader.get_metrics_data()))
if os.fork() == 0:
    os._exit(0)
os.wait()
