"""What the instrumentors share. It is light: under the launcher every Python process loads it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch_otel.capture.guard import guarded
from torch_otel.model import settings

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from torch_otel.lifecycle.runtime import Runtime


class Session:
    def __init__(self, options: Mapping[str, Any]) -> None:
        keywords = dict(options)
        self.tracer_provider: TracerProvider | None = keywords.pop("tracer_provider", None)
        self.meter_provider: MeterProvider | None = keywords.pop("meter_provider", None)
        keywords.pop("logger_provider", None)  # distros pass it to every instrumentor
        self.settings = settings.load(keywords)
        self.sets_up_sdk = False
        self.inherited: dict[str, Any] | None = None
        """The keywords of `instrument()`, for the processes that this one spawns."""
        self.users: set[object] = set()
        self.started: Runtime | None = None

    @property
    def runtime(self) -> Runtime:
        if self.started is None:
            from torch_otel.lifecycle.runtime import Runtime

            self.started = Runtime(self)
        return self.started


current: Session | None = None


def join(user: object, options: Mapping[str, Any]) -> Session:
    """The first to join decides the settings and providers."""
    global current
    candidate = Session(options)
    current = current or candidate
    current.users.add(user)
    return current


def finish_if_last(users: set[object]) -> None:
    """Export while every source is still attached."""
    if current and current.started and current.users <= users:
        current.started.finish()


def leave(user: object) -> None:
    global current
    if current is not None:
        current.users.discard(user)
        if not current.users:
            ended, current = current, None
            if ended.started:
                ended.started.close()


@guarded
def _after_fork() -> None:
    if current and current.started:
        current.started.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
