"""OpenTelemetry instrumentation for distributed PyTorch."""

from torch_otel.api import add_items, flush, instrument, set_step, step, uninstrument
from torch_otel.capture.wait_counters import wait_counter
from torch_otel.model.ddp_data import DDPLoggingData, ddp_logging_data
from torch_otel.version import __version__

__all__ = [
    "DDPLoggingData",
    "__version__",
    "add_items",
    "ddp_logging_data",
    "flush",
    "instrument",
    "set_step",
    "step",
    "uninstrument",
    "wait_counter",
]
