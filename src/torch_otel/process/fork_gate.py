"""Keeps forks and gRPC exports apart.

A child that is forked while another thread is in a gRPC call can deadlock in gRPC's fork handler.
A loader forks its workers every epoch, so a fork waits for exports, and exports wait for a fork.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, TypeVar

T = TypeVar("T")

PATIENCE_S = 1.0
"""A call that is older than this is waiting on a sick collector, and a fork cancels it."""


class _Export(NamedTuple):
    began: float
    cancel: Callable[[], object]


class ForkGate:
    """Any thread may export or fork, and every wait has a limit."""

    def __init__(self, patience: float = PATIENCE_S) -> None:
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._exports: dict[int, _Export] = {}
        self._forking: set[int] = set()

    def between_forks(self, export: Callable[[], T], cancel: Callable[[], object]) -> T:
        self._enter(cancel)
        try:
            return export()
        finally:
            self._leave()

    def allowing_forks(self, pause: Callable[[], T]) -> T:
        """For a part of an export that is outside gRPC."""
        export = self._leave()
        try:
            return pause()
        finally:
            if export:
                self._enter(export.cancel)

    def before_fork(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())
            if not self._exports:
                return
            latest = max(export.began for export in self._exports.values())
            self._wait_for_exports(latest + self._patience - monotonic())
            overdue = list(self._exports.values())
        for export in overdue:
            export.cancel()
        with self._changed:
            self._wait_for_exports(self._patience)

    def after_fork(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()

    def _wait_for_exports(self, seconds: float) -> None:
        self._changed.wait_for(lambda: not self._exports, seconds)

    def _enter(self, cancel: Callable[[], object]) -> None:
        with self._changed:
            # Longer than a fork's two waits, in case something cuts a fork's handlers short.
            self._changed.wait_for(lambda: not self._forking, 5 * self._patience)
            self._exports[threading.get_ident()] = _Export(monotonic(), cancel)

    def _leave(self) -> _Export | None:
        with self._changed:
            self._changed.notify_all()
            return self._exports.pop(threading.get_ident(), None)


gate = ForkGate()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=gate.before_fork, after_in_parent=gate.after_fork, after_in_child=gate.reset
    )
