"""What a session was started with."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch_otel.model import settings
from torch_otel.model.clock import SYSTEM_CLOCK, Clock

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class Options:
    """The first instrumentor's keywords. Only the thread that is starting the session changes it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        keywords = dict(given)
        self.tracer_provider: TracerProvider | None = keywords.pop("tracer_provider", None)
        self.meter_provider: MeterProvider | None = keywords.pop("meter_provider", None)
        if settings.LAUNCHER in sys.modules:
            from torch_otel.lifecycle import under_launcher

            under_launcher.bound_shutdown()
        if settings.RUNNER_NOTES in os.environ:
            from torch_otel.lifecycle import under_run

            tracer_provider, meter_provider = under_run.prepare()
            self.tracer_provider = self.tracer_provider or tracer_provider
            self.meter_provider = self.meter_provider or meter_provider
        keywords.pop("logger_provider", None)  # distros pass it to every instrumentor
        self.clock: Clock = keywords.pop("clock", SYSTEM_CLOCK)
        self.settings = settings.load(keywords)
        self.sets_up_sdk = False
        self.inherited: dict[str, Any] | None = None
        """The keywords of `instrument()`, for the processes that this one spawns."""
