"""What the instrumentors share. It is light: under the launcher every Python process loads it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch_otel.capture.guard import guarded
from torch_otel.lifecycle.options import Options
from torch_otel.model import settings

if TYPE_CHECKING:
    from torch_otel.lifecycle.runtime import Runtime


class Session:
    """Lasts from the first instrumentor's start to the last one's stop. Any thread may read it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.users: list[Any] = []
        """The instrumentors, in the order that they started."""
        self.started: Runtime | None = None
        self.forget_at_fork: list[Callable[[], object]] = []

    @property
    def runtime(self) -> Runtime:
        if self.started is None:
            from torch_otel.lifecycle.runtime import Runtime

            self.started = Runtime(self.options)
        return self.started


current: Session | None = None


def join(user: object, options: Mapping[str, Any]) -> Session:
    """The first to join decides the settings and providers."""
    global current
    candidate = Session(Options(options))
    current = current or candidate
    settings.export_text = current.options.settings.export_text
    current.users.append(user)
    return current


def finish_if_last(users: set[object]) -> None:
    """Export while every source is still attached."""
    if current and current.started and users.issuperset(current.users):
        current.started.finish()


def leave(user: object) -> None:
    global current
    if current is not None:
        current.users = [each for each in current.users if each is not user]
        if not current.users:
            ended, current = current, None
            if ended.started:
                ended.started.close()


@guarded
def _after_fork() -> None:
    if current and current.started:
        while current.forget_at_fork:
            current.forget_at_fork.pop()()
        current.started.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
