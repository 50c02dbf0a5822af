"""The life of telemetry in one process: dormant, awake, exited, and anew after a fork."""

from __future__ import annotations

import atexit
import gc
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from opentelemetry import metrics, trace

from torch_otel.capture import guard, wait_counters
from torch_otel.capture.guard import guarded
from torch_otel.capture.hooks.communication import Communication
from torch_otel.capture.hooks.graphs import Graphs
from torch_otel.capture.hooks.loop import Loop
from torch_otel.capture.patching.lookalikes import Function
from torch_otel.capture.patching.patches import Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.threads import Threads
from torch_otel.capture.system import cpu
from torch_otel.export import files, otlp, sdk, sending
from torch_otel.lifecycle import identity
from torch_otel.lifecycle.options import Options
from torch_otel.lifecycle.speaker import Speaker
from torch_otel.model import names
from torch_otel.model.records import Failure
from torch_otel.model.sites import Finished
from torch_otel.process import sdk_internals
from torch_otel.process.metrics import meters
from torch_otel.process.worker import Worker

_DEVICE_WAIT_S = 1.0
_SHORTEST_GC_S = 0.0002
_inherited: list[object] = []
"""A parent's device events. Freeing one calls CUDA, which would abort a forked child."""
_instrumented: set[int] = set()
"""The processes whose start an earlier `instrument()` has accounted for."""


class Runtime:
    """Builds the parts of one process, starts our threads at the first work, and ends them.

    Any thread may call it. A forked child gets new parts, so hold the runtime and not a part.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.never_wakes: Callable[[], bool] = lambda: False
        self.is_device_error: Callable[[Exception], bool] = lambda error: False
        self.has_framework = False
        self.before_exit: list[Callable[[], object]] = []
        self.after_fork: list[Callable[[], object]] = []
        self.on_device: list[Callable[[int], object]] = []
        self.after_step: list[Callable[[int], object]] = []
        self.patches = Patches()
        self.speaker = Speaker(options)
        self._gc_began = 0.0
        self._announced = False
        guard.is_the_jobs = self._take_device_error
        sending.cancel_exit()
        sdk_internals.keep_off_global_random(self.patches)
        sdk_internals.keep_grpc_out_of_forks(self.patches)
        sdk_internals.quiet_exporters(self.patches, otlp.RepeatFilter())
        self._begin(after_fork=False)
        files.file_under(lambda: self.recorder.identity)

    def flush(self, timeout: float) -> bool:
        if self._worker is None:
            return True
        deadline = time.monotonic() + timeout
        self.recorder.device.read()
        drained = self._worker.drain(lambda: timeout)
        return sending.drain(max(deadline - time.monotonic(), timeout / 3)) and drained

    @guarded
    def finish(self, error: BaseException | None = None, *, exiting: bool = False) -> None:
        """Write the work under way and the rank's exit. Nothing is recorded afterwards.

        A process that is `exiting` waits for no slow destination, however much is left to send.
        """
        worker = self._worker
        if worker is None or worker.processor.exited or os.getpid() != self._pid:
            return
        if error is None:
            self._read_last_marks(_DEVICE_WAIT_S)
            worker.exit(None, {})
        else:
            time.sleep(0.02)  # a collective's waiter wakes before the callback that notes its end
            self._read_last_marks(0.0)
            worker.exit(Failure.of(error, fatal=True), self.recorder.explain(error))
        self.announce()
        if exiting:
            sending.begin_exit()
        worker.drain(lambda: sending.time_left(sending.EXIT_WAIT_S))
        sending.begin_exit()
        sending.drain(sending.EXIT_WAIT_S)
        worker.stop()
        self.recorder.retire()

    def close(self) -> None:
        self.finish()
        sending.cancel_exit()
        guard.is_the_jobs = None
        identity.tell_children(is_rank=False)
        self.recorder.retire()
        wait_counters.on_first_use.clear()
        atexit.unregister(self._at_exit)
        self.patches.undo()

    def forked(self) -> None:
        meters.forget_all()
        self.recorder.leave_active_step()
        _inherited.append(self.recorder.device)
        self._begin(after_fork=True)
        for callback in self.after_fork:
            callback()

    def announce(self) -> None:
        """Once the run id is final, rank 0 says where to look."""
        own = self.recorder.identity
        if not self._announced and self._worker is not None:
            self._announced = True
            if own.rank == 0 and (line := sdk.describe(self._worker.writer.provider, own.run_id)):
                print(line, file=sys.stderr, flush=True)

    def _begin(self, *, after_fork: bool) -> None:
        guard.reset()
        wait_counters.reset(after_fork=after_fork)
        settings = self.options.settings
        recorder = Recorder(
            settings, identity.from_environment(settings.run_id), self.options.clock
        )
        if os.getpid() not in _instrumented:
            _instrumented.add(os.getpid())
            recorder.started_at -= cpu.process_age()
        self.recorder, self.threads = recorder, Threads(recorder)
        self.communication = Communication(recorder, self.threads)
        self.graphs = Graphs(recorder, self.threads, self.communication)
        self.loop = Loop(recorder, self.threads, self.graphs)
        self.recorder.device.on_use = self.on_device
        self.recorder.after_step = self.after_step
        self.recorder.on_wake = self._wake
        self.recorder.on_run_known = guarded(self.announce)
        self._worker: Worker | None = None
        self._pid = os.getpid()
        self._is_helper = identity.helps_a_rank()
        self._announced = self._device_failed = False
        wait_counters.on_first_use[:] = [self.recorder.wake]

    @guarded
    def _wake(self) -> None:
        if self._is_helper or self.never_wakes():
            self.recorder.retire()
            return
        options = self.options
        if options.sets_up_sdk:
            sdk.set_up(options.settings)
        sdk.wake()
        self._worker = Worker(
            self.recorder,
            options.tracer_provider,
            options.meter_provider,
            sdk.metrics_interval(),
            early_metrics=sdk.writes_metric_files(),
        )
        self._worker.start()
        # Registered late, so that it runs before the providers' own shutdown.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        # A child of multiprocessing's fork or forkserver leaves without running atexit.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=100)
        if self._on_gc not in gc.callbacks:
            gc.callbacks.append(self._on_gc)
            self.patches.on_undo(lambda: gc.callbacks.remove(self._on_gc))
            self._follow(self._worker.writer.provider)
            self._follow(options.meter_provider or metrics.get_meter_provider())

    def _take_device_error(self, error: Exception) -> bool:
        """A failed kernel fails every later call on its device, and ours may be the first."""
        if not self.is_device_error(error):
            return False
        if not self._device_failed:
            self._device_failed, now = True, self.options.clock.now()
            began = self.threads.here().phases.begin_other("operation", names.DEVICE_ERROR, now)
            failure = Failure("DeviceError", str(error).partition("\n")[0])
            self.recorder.add(Finished(began, self.options.clock.now(), failure))
        return True

    def _read_last_marks(self, patience: float) -> None:
        """The job is over, and its last steps may still be running. This polls, and never blocks."""
        device, deadline = self.recorder.device, time.monotonic() + patience
        device.read()
        while device.is_behind and time.monotonic() < deadline:
            time.sleep(0.01)
            device.read()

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
        if self._worker is not None and not self._worker.processor.exited:
            self._worker.drain(lambda: sending.EXIT_WAIT_S, metrics_too=False)

    @guarded
    def _at_exit(self) -> None:
        if not self.patches.active or os.getpid() != self._pid:
            return
        error = (
            None if hasattr(sys, "ps1") else getattr(sys, "last_value", None) or sys.exc_info()[1]
        )
        if error is not None and not isinstance(error, SystemExit):
            self.finish(error, exiting=True)  # first: the launcher may be about to kill us
        while self.before_exit:
            self.before_exit.pop()()
        self.finish(exiting=True)

    @guarded
    def _on_gc(self, phase: str, info: object) -> None:
        now = self.options.clock.now()
        if phase == "start":
            self._gc_began = now
        elif now - self._gc_began >= _SHORTEST_GC_S and self.recorder.awake:
            self.recorder.note_collection(self._gc_began, now)
