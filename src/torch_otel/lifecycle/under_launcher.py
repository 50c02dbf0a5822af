"""Keeps the exporters that `opentelemetry-instrument` made from holding up a job's exit.

With no collector listening, each of them retries for ten seconds or more as it shuts down.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

from opentelemetry import metrics, trace

from torch_otel.process import sdk_internals

_BOUNDED_ALREADY = {"torch_otel_file", "torch_otel_otlp", "console", "none", ""}


@functools.cache
def bound_shutdown() -> None:
    providers = {"TRACES": trace.get_tracer_provider(), "METRICS": metrics.get_meter_provider()}
    for signal, provider in providers.items():
        exporters = os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower().split(",")
        if not _BOUNDED_ALREADY.issuperset(map(str.strip, exporters)):
            sdk_internals.wrap_shutdown_at_exit(provider, _promptly)


def _promptly(shut_down: Callable[[], object]) -> None:
    if "torch" not in sys.modules:  # then it is some other program, and none of our business
        shut_down()
        return
    from torch_otel.capture import bounded
    from torch_otel.export import sending

    sending.begin_exit()
    bounded.within(max(sending.time_left(sending.EXIT_WAIT_S), sending.MOMENT_S), shut_down)
