"""Our two threads: one reads the tape and writes spans, the other flushes the providers.

A flush can block for as long as a collector is silent, and the watchdog must not wait for it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.instrumentation.utils import suppress_instrumentation

from torch_otel.capture.guard import guarded
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.system import cpu
from torch_otel.model import names
from torch_otel.model.records import Attributes, Failure
from torch_otel.process.metrics import meters
from torch_otel.process.metrics.series import Point
from torch_otel.process.own_cost import OwnCost
from torch_otel.process.own_threads import Slices
from torch_otel.process.processor import Processor
from torch_otel.process.spans.writer import SpanWriter, span_context

# Between steps the caches are cold, so a turn costs nearly as much for one step as for several.
_TICK_S = 1.0
_WAKES_A_SECOND = 10
_HISTOGRAMS_EVERY_S = 10.0
_MOST_UNRECORDED = 2000
_EARLY_METRICS_EVERY_S, _EARLY_METRICS_FOR_S = 4.0, 60.0
"""The SDK first exports after a minute, and a job that is killed before then would leave none."""


class Worker:
    """Gives the `Processor` its turns. A flush, an exit or the SDK's reader may take one too, so
    turns hold a lock. No training thread ever waits for it unless the job asked to flush.
    """

    def __init__(
        self,
        recorder: Recorder,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        metrics_every_s: float | None = None,
        *,
        early_metrics: bool = False,
    ) -> None:
        self._now = recorder.clock.now
        self._nudge = threading.Event()
        self.writer = SpanWriter(tracer_provider, recorder.clock)
        self.processor = Processor(recorder, self.writer, self._nudge.set)
        self._cost = OwnCost(recorder.hook_time)
        self.processor.traces.rows.summaries.append(self._cost.attributes)
        self._recorder = recorder
        self._meter_provider = meter_provider
        self._meters = meters.of(meter_provider or metrics.get_meter_provider())
        self._metrics_every_s = metrics_every_s
        is_chosen = bool(os.environ.get("OTEL_METRIC_EXPORT_INTERVAL")) or not early_metrics
        self._early_until = 0.0 if is_chosen else self._now() + _EARLY_METRICS_FOR_S
        self._metrics_due_at = self._next_metrics()
        self._histograms_due_at = 0.0
        self._turning = threading.RLock()
        self._stopped = False
        # Half of the SDK's queue, which drops what doesn't fit. The rest is for the user's spans.
        queue_size = os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", "").strip()
        self._window = max(1, int(queue_size) // 2) if queue_size.isdecimal() else 1024
        self._written = self._flushed = 0
        self._flushes = threading.Condition()
        self._requested = self._completed = 0
        self._metrics_too = False
        recorder.would_trace = self.processor.sampling.lane_context
        self._meters.follow(self._points)  # last, since a reader's thread may collect at once

    def start(self) -> None:
        for name, loop in (("torch-otel", self._process), ("torch-otel-flush", self._flush)):
            threading.Thread(target=loop, name=name, daemon=True).start()

    def stop(self) -> None:
        """What is left goes to the provider, which exports it as it shuts down."""
        if self._turning.acquire(blocking=False):
            try:
                self._write_spans(urgent=True)
            finally:
                self._turning.release()
        self._stopped = True
        self._nudge.set()
        self._request_flush()

    @guarded
    def turn(self, *, everything: bool = False, collecting: bool = False) -> None:
        if not self._turning.acquire(timeout=2):  # a span processor of the user's is stuck
            return
        try:
            if collecting:
                self._cost.read()
            stalled = not self.processor.exited and self.processor.turn(
                everything=everything, up_to_date=collecting
            )
            due = collecting or self._now() >= self._histograms_due_at
            due = due or self.processor.totals.unrecorded > _MOST_UNRECORDED
            settled = self.processor.is_settled
            if everything or stalled or (due and settled):
                self._record_histograms()
            self._write_spans(urgent=stalled)
        finally:
            self._turning.release()
        for metric in () if collecting else list(self.processor.totals.measured):
            self._meters.define_gauge(metric)
        if stalled or self._now() >= self._metrics_due_at:
            self._metrics_due_at = self._next_metrics()
            self._request_flush(metrics_too=True)
        elif self._written > self._flushed:
            self._request_flush()

    def exit(self, failure: Failure | None, notes: Attributes) -> None:
        if self._turning.acquire(timeout=2):
            try:
                self.processor.exit(failure, notes)
            finally:
                self._turning.release()

    def drain(self, patience: Callable[[], float], *, metrics_too: bool = True) -> bool:
        """Export all that is finished. Gives up when one flush takes longer than `patience` says."""
        if self._stopped:
            return True
        self.turn(everything=True)
        while True:
            last = not self.processor.traces.outbox
            request = self._request_flush(metrics_too=metrics_too and last)
            if not self._await_flush(request, patience()):
                return False
            if last:
                return True
            remaining = len(self.processor.traces.outbox)
            self.turn()
            if len(self.processor.traces.outbox) >= remaining and self._written == self._flushed:
                return not remaining

    def _next_metrics(self) -> float:
        now = self._now()
        return now + (
            _EARLY_METRICS_EVERY_S if now < self._early_until else self._metrics_every_s or inf
        )

    @suppress_instrumentation()
    def _process(self) -> None:
        while not self._stopped:
            self._sample_for(min(_TICK_S, max((self.processor.stall_timeout or inf) / 2, 0.1)))
            self._nudge.clear()
            if not self._stopped:
                self.turn()

    def _sample_for(self, seconds: float) -> None:
        """Wait for the next turn or a nudge, and sample the training thread's stack meanwhile."""
        samples, deadline = self.processor.stack_samples, time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._wait(min(left, max(samples.due_at - self._now(), 0.001))):
                return
            if self._now() >= samples.due_at:
                driver = self.processor.traces.driver
                samples.take(driver.id if driver else threading.main_thread().ident or 0)
                self._read_queue()

    def _wait(self, seconds: float) -> bool:
        """For a nudge. Waking very late means that the process was suspended, or that the GIL was held.

        A thread that waits for the GIL wakes every 5 ms to ask for it, and a suspended one never does.
        """
        began, blocked = time.monotonic(), cpu.times_blocked()
        was_nudged = self._nudge.wait(seconds)
        late = time.monotonic() - began - seconds
        if late > _TICK_S and 0 < cpu.times_blocked() - blocked < late * _WAKES_A_SECOND:
            self.processor.was_suspended(late)
        return was_nudged

    @guarded
    def _read_queue(self) -> None:
        if self._turning.acquire(blocking=False):
            try:
                self.processor.host_counters.read_queue(self._now())
            finally:
                self._turning.release()

    @guarded
    def _record_histograms(self) -> None:
        self._histograms_due_at = self._now() + _HISTOGRAMS_EVERY_S
        identity = self._recorder.identity.attributes()
        for metric, values, labels in self.processor.totals.take_histogram_values():
            self._meters.record(metric, values, {**labels, **identity})
        traced, self.processor.totals.traced_steps = self.processor.totals.traced_steps, []
        for seconds, labels, lane in traced:
            self._meters.record_traced_step(seconds, {**labels, **identity}, span_context(*lane))

    @guarded
    def _write_spans(self, *, urgent: bool) -> None:
        outbox, slices = self.processor.traces.outbox, Slices()
        self.writer.read_clock()
        while outbox and (urgent or self._written - self._flushed < self._window):
            self._written += 1
            self.writer.write(outbox.popleft())
            slices.rest_if_due()

    def _points(self) -> Iterator[Point]:
        self.turn(collecting=True)  # the SDK reads histograms after it has called back
        if not (self._written or self.processor.is_settled):
            return  # the run id may yet change, and would leave a set of dead series
        yield from self.processor.points()
        yield names.CPU_TIME, self._cost.seconds, self._recorder.identity.attributes()

    def _request_flush(self, *, metrics_too: bool = False) -> int:
        with self._flushes:
            self._requested += 1
            self._metrics_too |= metrics_too
            self._flushes.notify_all()
            return self._requested

    def _await_flush(self, request: int, timeout: float) -> bool:
        with self._flushes:
            return self._flushes.wait_for(lambda: self._completed >= request, timeout)

    def _flush(self) -> None:
        while True:
            with self._flushes:
                self._flushes.wait_for(lambda: self._requested > self._completed)
                request, metrics_too, self._metrics_too = self._requested, self._metrics_too, False
            if self._stopped:
                return
            written = self._written
            force_flush(self.writer.provider)
            if metrics_too:
                force_flush(self._meter_provider or metrics.get_meter_provider())
            with self._flushes:
                self._flushed, self._completed = written, request
                self._flushes.notify_all()
            if self.processor.traces.outbox:
                self._nudge.set()


@guarded
def force_flush(provider: Any) -> None:
    # The class's method: the instance's may be ours, which waits for this thread.
    if flush := getattr(type(provider), "force_flush", None):
        flush(provider)
