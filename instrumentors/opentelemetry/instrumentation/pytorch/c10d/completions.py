"""Learns from its future when an operation on the host completes.

A Python callback that the backend's thread runs while the interpreter shuts down aborts the process,
and a callback can't be removed. So ours goes on a relay future, which we complete ourselves at exit.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any

from torch._C import _collect_all  # torch 2.8 to 2.16; the public one builds types on each call

from torch_otel.model.sites import Issued
from torch_otel.probe import (
    Probe,
    guarded,
)

_EXIT_WAIT_S = 1.0
_FORKS_CAN_DEADLOCK = sys.version_info < (3, 12)
_this_thread = threading.local()


def _keep_thread_state() -> None:
    """Stops the backend's thread from making a new Python thread state for every callback.

    Making one takes a lock, and a child that is forked meanwhile never starts (CPython's gh-112275).
    A loader forks its workers right after an epoch's last all-reduce, which is when we are called.
    """
    if not hasattr(_this_thread, "is_kept"):
        _this_thread.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()  # never released; the GIL still is, when we return


class Completions:
    """The issuing thread starts each watch, and the backend's own thread ends it."""

    def __init__(self, probe: Probe) -> None:
        self._relays: dict[int, tuple[Any, Any]] = {}
        """By call: its relay, and its own future."""
        self._probe = probe
        probe.process.after_fork(self._relays.clear)
        probe.process.before_exit(self._detach)
        probe.on_undo(self._detach_later)

    def watch(self, call: Issued, host_work: Any) -> bool:
        """Returns whether it has a future."""
        try:
            future = host_work.get_future()
        except RuntimeError:
            self._probe.communication.has_no_future(call)
            return False
        if future.done():
            self._read(call, future)
        else:
            relay = _collect_all([future])
            self._relays[id(call)] = relay, future
            relay.add_done_callback(functools.partial(self._completed, call))
        return True

    def catch_up(self, calls: Sequence[Issued]) -> None:
        """The job has waited for these, while the backend's thread may still be waiting for the GIL."""
        for call in calls:
            self._end(call)

    @guarded
    def _completed(self, call: Issued, relay: object) -> None:
        if _FORKS_CAN_DEADLOCK:
            _keep_thread_state()
        self._end(call)
        self._relays.pop(id(call), None)

    def _end(self, call: Issued) -> None:
        watched = self._relays.get(id(call))
        if watched and not call.completed_at and watched[1].done():
            self._read(call, watched[1])

    @guarded
    def _detach(self) -> None:
        deadline = monotonic() + _EXIT_WAIT_S
        while self._relays and monotonic() < deadline:
            sleep(0.01)
        for relay, _ in list(self._relays.values()):
            # Never freed: the backend's thread would be the one to do it, and would need the GIL.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(relay))
            with contextlib.suppress(RuntimeError):  # it has just completed
                relay.set_result(None)

    def _detach_later(self) -> None:
        if self._relays:
            atexit.register(self._detach)

    def _read(self, call: Issued, future: Any) -> None:
        try:
            future.value()
        except Exception as error:
            self._probe.communication.completed(call, error)
        else:
            self._probe.communication.completed(call)
