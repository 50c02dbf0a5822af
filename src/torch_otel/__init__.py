"""OpenTelemetry instrumentation for distributed PyTorch."""

from typing import TYPE_CHECKING

from torch_otel.api import add_items, flush, instrument, set_step, step, uninstrument
from torch_otel.capture.wait_counters import wait_counter
from torch_otel.model.ddp_data import DDPLoggingData, ddp_logging_data
from torch_otel.version import __version__

if TYPE_CHECKING:
    from torch_otel.report.errors import InputError as InputError
    from torch_otel.report.result import Report as Report
    from torch_otel.report.result import load_report as load_report
else:

    def __getattr__(name: str) -> object:
        """The report's libraries load on first use, so a training process never pays for them."""
        if name not in ("InputError", "Report", "load_report"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch_otel.report import errors, result

        return getattr(errors if name == "InputError" else result, name)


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
