"""Learns from its future when an operation on the host completes.

A Python callback that the backend's thread runs while the interpreter shuts down aborts the process,
and a callback can't be removed. So ours goes on a relay future, which we complete ourselves at exit.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
from time import perf_counter, sleep
from typing import Any

from opentelemetry.instrumentation.pytorch.c10d.waits import end
from torch._C import _collect_all  # torch 2.8 to 2.16; the public one builds types on each call

from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model.records import Collective

_EXIT_WAIT_S = 1.0


class Completions:
    def __init__(self, patches: Patches, runtime: Runtime) -> None:
        self._relays: dict[Collective, Any] = {}
        runtime.after_fork.append(self._relays.clear)
        runtime.before_exit.append(self._detach)
        patches.on_undo(self._detach_later)

    def watch(self, call: Collective, future: Any) -> None:
        if future.done():
            _read(call, future)
        else:
            relay = self._relays[call] = _collect_all([future])
            relay.add_done_callback(functools.partial(self._completed, call, future))

    @guarded
    def _completed(self, call: Collective, future: Any, relay: object) -> None:
        if self._relays.pop(call, None) is not None and future.done():
            _read(call, future)

    @guarded
    def _detach(self) -> None:
        deadline = perf_counter() + _EXIT_WAIT_S
        while self._relays and perf_counter() < deadline:
            sleep(0.01)
        for relay in list(self._relays.values()):
            # Never freed: the backend's thread would be the one to do it, and would need the GIL.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(relay))
            with contextlib.suppress(RuntimeError):  # it has just completed
                relay.set_result(None)

    def _detach_later(self) -> None:
        if self._relays:
            atexit.register(self._detach)


def _read(call: Collective, future: Any) -> None:
    try:
        future.value()
    except Exception as error:
        end(call, error)
    else:
        call.end = call.end or perf_counter()
