"""OpenTelemetry instrumentation for distributed PyTorch."""

import importlib
from typing import TYPE_CHECKING

from torch_otel.api import add_items, flush, instrument, set_step, step, uninstrument
from torch_otel.capture.wait_counters import wait_counter
from torch_otel.model.ddp_data import DDPLoggingData, ddp_logging_data
from torch_otel.version import __version__

if TYPE_CHECKING:
    from torch_otel.report.detectors.bottleneck import Bottleneck as Bottleneck
    from torch_otel.report.detectors.correctness import Fault as Fault
    from torch_otel.report.detectors.finding import Finding as Finding
    from torch_otel.report.errors import InputError as InputError
    from torch_otel.report.facts.places import Place as Place
    from torch_otel.report.facts.steps.budget import Budget as Budget
    from torch_otel.report.result import Report as Report
    from torch_otel.report.result import load_report as load_report
else:
    _IN_THE_REPORT = {
        "Bottleneck": "detectors.bottleneck",
        "Budget": "facts.steps.budget",
        "Fault": "detectors.correctness",
        "Finding": "detectors.finding",
        "InputError": "errors",
        "Place": "facts.places",
        "Report": "result",
        "load_report": "result",
    }

    def __getattr__(name: str) -> object:
        """The report's libraries load on first use, so a training process never pays for them."""
        if name not in _IN_THE_REPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.report.{_IN_THE_REPORT[name]}"), name)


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
