"""The life of telemetry in one process: dormant, awake, exited, and anew after a fork."""

from __future__ import annotations

import atexit
import gc
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter, sleep
from typing import Any

from opentelemetry import metrics, trace

from torch_otel import wait_counters
from torch_otel.capture import guard
from torch_otel.capture.guard import guarded
from torch_otel.capture.patches import Function, Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.export import otlp, sdk
from torch_otel.lifecycle.session import Session
from torch_otel.model import names
from torch_otel.model.identity import Identity, helps_a_rank, take_seat
from torch_otel.model.records import Failure, Pause
from torch_otel.process import meters, sdk_internals
from torch_otel.process.pump import Pump, force_flush
from torch_otel.process.spans import SpanWriter
from torch_otel.process.traces import Traces

EXIT_WAIT_S = 3.0
_SHORTEST_GC_S = 0.0002


class Runtime:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.never_wakes: Callable[[], bool] = lambda: False
        self.has_torch = False
        self.before_exit: list[Callable[[], object]] = []
        self.after_fork: list[Callable[[], object]] = []
        self.patches = Patches()
        self._gc_began = 0.0
        self._announced = False
        sdk_internals.keep_off_global_random(self.patches)
        sdk_internals.quiet_exporters(self.patches, otlp.RepeatFilter())
        self._begin(after_fork=False)

    def flush(self, timeout: float, *, metrics_too: bool = True) -> bool:
        if self._pump is None:
            return True
        deadline = perf_counter() + timeout
        self.recorder.device.seal()
        self.recorder.device.settle()
        drained = self._pump.drain(timeout, metrics_too=metrics_too)
        return otlp.drain(max(deadline - perf_counter(), timeout / 3)) and drained

    @guarded
    def finish(self, error: BaseException | None = None) -> None:
        """Write the work under way and the rank's exit. Nothing is recorded afterwards."""
        pump = self._pump
        if pump is None or pump.reducer.exited or os.getpid() != self._pid:
            return
        if error is not None:
            sleep(0.02)  # a collective's waiter wakes before the callback that notes its failure
        self.recorder.device.seal()
        self.recorder.device.settle()
        pump.exit(
            Failure.of(error) if error else None, self.recorder.explain(error) if error else {}
        )
        self.announce()
        otlp.begin_exit(EXIT_WAIT_S)
        self.flush(EXIT_WAIT_S)
        pump.stop()
        self.recorder.retire()

    def close(self) -> None:
        self.finish()
        otlp.cancel_exit()
        take_seat(False)
        self.recorder.retire()
        wait_counters.on_first_use.clear()
        atexit.unregister(self._at_exit)
        self.patches.undo()

    def forked(self) -> None:
        meters.forget_all()
        self._begin(after_fork=True)
        for callback in self.after_fork:
            callback()

    def speak_for(self, rank: Identity, exit_code: int) -> None:
        """In the launcher's agent: write the exit of a rank that could not write its own."""
        if self.session.sets_up_sdk:
            sdk.set_up(self.session.settings)
        writer = SpanWriter(self.session.tracer_provider)
        traces = Traces(Recorder(self.session.settings, rank), writer)
        traces.exit(Failure("exit", f"exit code {exit_code}"), {names.EXIT_CODE: exit_code})
        writer.read_clock()
        writer.write(traces.outbox.popleft())
        threading.Thread(target=force_flush, args=(writer.provider,), daemon=True).start()

    def announce(self) -> None:
        """Once the run id is final, rank 0 says where to look."""
        identity = self.recorder.identity
        if not self._announced and self._pump is not None:
            self._announced = True
            if identity.rank == 0 and (
                line := sdk.describe(self._pump.writer.provider, identity.run_id)
            ):
                print(line, file=sys.stderr, flush=True)

    def _begin(self, *, after_fork: bool) -> None:
        guard.reset()
        wait_counters.reset(after_fork=after_fork)
        settings = self.session.settings
        self.recorder = Recorder(settings, Identity.from_environment(settings.run_id))
        self.recorder.on_wake = self._wake
        self.recorder.on_run_known = guarded(self.announce)
        self._pump: Pump | None = None
        self._pid = os.getpid()
        self._is_helper = helps_a_rank()
        self._announced = False
        wait_counters.on_first_use[:] = [self.recorder.wake]

    @guarded
    def _wake(self) -> None:
        if self._is_helper or self.never_wakes():
            self.recorder.retire()
            return
        session = self.session
        if session.sets_up_sdk:
            sdk.set_up(session.settings)
        sdk.wake()
        self._pump = Pump(
            self.recorder, session.tracer_provider, session.meter_provider, sdk.metrics_interval()
        )
        self._pump.start()
        # Registered late, so that it runs before the providers' own shutdown.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        # A child of multiprocessing's fork or forkserver leaves without running atexit.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        if self._on_gc not in gc.callbacks:
            gc.callbacks.append(self._on_gc)
            self.patches.on_undo(lambda: gc.callbacks.remove(self._on_gc))
            self._follow(self._pump.writer.provider)
            self._follow(session.meter_provider or metrics.get_meter_provider())

    def _follow(self, provider: trace.TracerProvider | metrics.MeterProvider) -> None:
        """Hand over what we hold before the user flushes or shuts down their provider."""

        def after(action: Callable[[], object]) -> Callable[[Function], Function]:
            def wrap(original: Function) -> Function:
                def wrapper(*args: Any, **kwargs: Any) -> Any:
                    action()
                    return original(*args, **kwargs)

                return wrapper

            return wrap

        if hasattr(provider, "force_flush") and hasattr(provider, "shutdown"):
            self.patches.wrap(provider, "force_flush", after(self._hand_over))
            self.patches.wrap(provider, "shutdown", after(self.finish))

    @guarded
    def _hand_over(self) -> None:
        if self._pump is not None and not self._pump.reducer.exited:
            self._pump.drain(EXIT_WAIT_S, metrics_too=False)

    @guarded
    def _at_exit(self) -> None:
        if not self.patches.active or os.getpid() != self._pid:
            return
        error = (
            None if hasattr(sys, "ps1") else getattr(sys, "last_value", None) or sys.exc_info()[1]
        )
        if error is not None and not isinstance(error, SystemExit):
            self.finish(error)  # first: the launcher may be about to kill us
        while self.before_exit:
            self.before_exit.pop()()
        self.finish()

    @guarded
    def _on_gc(self, phase: str, info: object) -> None:
        now = perf_counter()
        if phase == "start":
            self._gc_began = now
        elif now - self._gc_began >= _SHORTEST_GC_S and self.recorder.awake:
            self.recorder.add(Pause("gc", self._gc_began, now))
