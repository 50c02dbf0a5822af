"""What the job's threads and ours share: the tape, and a few facts beside it."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry import context, trace

from torch_otel.capture import guard
from torch_otel.capture.current_span import DetectedStep
from torch_otel.capture.device.clock import DeviceClock
from torch_otel.capture.hook_time import HookTime, is_timed
from torch_otel.capture.system import loop_site, memory
from torch_otel.capture.tape import Tape
from torch_otel.model.clock import SYSTEM_CLOCK, Clock
from torch_otel.model.identity import Identity
from torch_otel.model.records import Attributes, Collected
from torch_otel.model.settings import Settings
from torch_otel.model.sites import Parent


class Recorder:
    """For one process and attempt. A forked child gets a new one.

    Our thread reads the tape, and attributes that are only ever replaced whole.
    """

    def __init__(self, settings: Settings, identity: Identity, clock: Clock = SYSTEM_CLOCK) -> None:
        self.settings, self.identity, self.clock = settings, identity, clock
        self.started_at = clock.now()
        """When the time that this rank accounts for began."""
        self.tape = Tape()
        self.add = self.tape.add
        self.device = DeviceClock(clock, self.add, enabled=settings.device_timing_every > 0)
        self.awake = False
        """Whether the process has trained or communicated. Until then it has no thread of ours."""
        self.steps_are_final = False
        """Our thread sets this when it exports a step. None can be withdrawn after that."""
        self.active_step: DetectedStep | None = None
        self.has_optimizer = False
        self.hook_time = HookTime()
        self.loop_site: loop_site.Site = ()
        """Where the training thread ended its last step."""
        self.crash_notes: Attributes = {}
        """What helps to explain an out-of-memory error."""
        self.after_step: list[Callable[[int], object]] = []
        self.after_step_on_device: Callable[[int], object] = lambda steps: None
        self.on_wake: Callable[[], object] = lambda: None
        self.on_run_known: Callable[[], object] = lambda: None
        self.would_trace: Callable[[int], trace.SpanContext | None] = lambda number: None

    def step_counted(self, number: int) -> None:
        self.hook_time.steps += 1
        self.hook_time.timed_steps += guard.timer is not None
        guard.timer = self.hook_time if is_timed(number + 1) else None

    def note_collection(self, start: float, end: float) -> None:
        """Of garbage. It stops every thread."""
        self.add(Collected(start, end))

    def wake(self) -> None:
        if not self.awake:
            self.awake = True
            self.on_wake()

    def retire(self) -> None:
        """Keep nothing from now on, since no thread of ours will take it."""
        self.awake, guard.timer = True, None
        self.after_step = []
        self.tape.close()
        self.device.device = self.device.index = None
        self.would_trace = lambda number: None
        self.leave_active_step()

    def leave_active_step(self) -> None:
        """For one that will never end, as in a forked child."""
        if self.active_step:
            self.active_step.close()

    def explain(self, error: BaseException) -> Attributes:
        """For an out-of-memory error, what ran and how much memory was in use."""
        if not memory.ran_out(error):
            return {}
        return {**self.crash_notes, **memory.attributes(self.device.read_memory())}


def users_span() -> Parent | None:
    """The sampled span that is active on this thread."""
    if current := context.get_current():
        span = trace.get_current_span(current)
        if type(span) is not DetectedStep and (ids := span.get_span_context()).trace_flags.sampled:
            return ids.trace_id, ids.span_id
    return None
