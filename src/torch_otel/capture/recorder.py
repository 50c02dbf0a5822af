"""What instrumentors call. It only notes things: the pump turns them into telemetry."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any
from weakref import WeakSet

from opentelemetry import context, trace

from torch_otel.capture import guard, memory
from torch_otel.capture.device import DeviceClock
from torch_otel.capture.steps import Steps
from torch_otel.model.identity import Identity
from torch_otel.model.names import Metric
from torch_otel.model.records import Attributes, Failure, Group, Operation, Timed
from torch_otel.model.settings import Settings

MOST_QUEUED = 200_000
_MOST_GAUGE_POINTS = 8


class Recorder:
    """One process's state for one attempt. A forked child gets a new one."""

    def __init__(self, settings: Settings, identity: Identity) -> None:
        self.settings = settings
        self.identity = identity
        self.inbox: deque[Timed] = deque()
        self.device = DeviceClock(settings)
        self.steps = Steps(self)
        self.groups: WeakSet[Group] = WeakSet()
        self.joining = identity.world_size > 1
        """Whether the rank and run id may still change."""
        self.left_world_at = 0.0
        self.training_thread = threading.main_thread().ident
        self.awake = False
        self.gauges: dict[Metric, dict[tuple[tuple[str, Any], ...], float]] = {}
        self.points: deque[tuple[Metric, float, Attributes]] = deque(maxlen=1024)
        self.facts: Attributes = {}
        """What the setup root says of the process: versions."""
        self.crash_notes: Attributes = {}
        """What helps to explain an out-of-memory error."""
        self.on_wake: Callable[[], object] = lambda: None
        self.on_run_known: Callable[[], object] = lambda: None
        self.would_trace: Callable[[int], trace.SpanContext | None] = lambda number: None

    def add(self, record: Timed) -> None:
        if not self.awake:
            self.wake()
        if len(self.inbox) < MOST_QUEUED:
            self.inbox.append(record)
        else:
            guard.dropped["records"] += 1

    def add_work(self, record: Timed) -> None:
        """Add a record that goes under the user's active span if it falls in no step."""
        if (current := context.get_current()) and not self.steps.declared:
            parent = trace.get_current_span(current).get_span_context()
            if parent.trace_flags.sampled:
                record.parent = parent
        self.add(record)

    def wake(self) -> None:
        if not self.awake:
            self.awake = True
            self.training_thread = threading.get_ident()
            self.on_wake()

    def retire(self) -> None:
        """Keep nothing from now on, since no pump will take it."""
        self.awake = True
        self.inbox = deque(maxlen=0)
        self.would_trace = lambda number: None

    def begin(self, name: str, attributes: Attributes | None = None) -> Operation:
        operation = Operation(name, perf_counter(), attributes or {})
        self.add_work(operation)
        return operation

    def finish(self, operation: Operation, error: BaseException | None) -> None:
        end = perf_counter()
        if error is not None:
            operation.failure = Failure.of(error)
            operation.attributes.update(self.explain(error))
        operation.end = end
        self.steps.interlude(end)

    def explain(self, error: BaseException) -> Attributes:
        """For an out-of-memory error, what ran and how much memory was in use."""
        if not memory.ran_out(error):
            return {}
        return {**self.crash_notes, **memory.attributes(self.device.read_memory())}

    def set_gauge(self, metric: Metric, value: float, labels: Attributes) -> None:
        points, key = self.gauges.setdefault(metric, {}), tuple(labels.items())
        if key in points or len(points) < _MOST_GAUGE_POINTS:
            points[key] = value
        else:
            guard.dropped["series"] += 1
