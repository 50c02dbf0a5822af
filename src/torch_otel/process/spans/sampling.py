"""Decides which steps become traces, and gives them the ids that all ranks derive alike."""

from __future__ import annotations

import functools
import statistics
from collections import deque
from collections.abc import Callable

from opentelemetry.trace import SpanContext

from torch_otel.capture.recorder import Recorder
from torch_otel.model import names
from torch_otel.model.limits import RateLimit
from torch_otel.model.records import Attributes
from torch_otel.process.spans.writer import span_context

_LOW_BITS = (1 << 64) - 1
_SLOW_BY_S = 0.05


class Sampling:
    """The training thread calls `lane_context`, and only our thread calls the rest."""

    def __init__(self, recorder: Recorder, samples: Callable[[int, str, Attributes], bool]) -> None:
        """`samples` is what the user's sampler says of a root with this trace id and name."""
        self._recorder, self._settings, self._samples = recorder, recorder.settings, samples
        self._durations: deque[float] = deque(maxlen=32)
        clock = recorder.clock
        self._slow, self._failed = RateLimit(clock, 5, 30.0), RateLimit(clock, 20, 5.0)
        self._notable = RateLimit(clock, 100, 1.0)
        # Asked on the training thread and again on ours, a stateful sampler must answer only once.
        self._sampled = functools.lru_cache(maxsize=1024)(self._ask_sampler)

    def lane_context(self, number: int) -> SpanContext | None:
        """The `rank N` span that step `number` will have, if it is scheduled."""
        if not self.is_scheduled(number):
            return None
        return span_context(self.ids(names.STEP, number)[0], self.lane_id(number))

    def is_scheduled(self, number: int) -> bool:
        """Whether every rank traces this step."""
        return self._settings.schedules(number) and self._sampled(number)

    def traces_as_failed(self) -> bool:
        return self._failed.allows()

    def traces_as_slow(self, number: int, duration: float, *, traced: bool) -> bool:
        """Call it for each step in turn. One that is `traced` anyway uses up none of the limit."""
        slow = not self.passes_as_usual(duration)
        if slow:
            self._durations.append(duration)
        return slow and not traced and self._slow.allows() and self._sampled(number)

    def passes_as_usual(self, duration: float) -> bool:
        """If it does, the step needs no `traces_as_slow`."""
        recent = self._durations
        stands_out = len(recent) >= 3 and duration > recent[-1] + _SLOW_BY_S
        if stands_out and duration > 2 * statistics.median(recent) + _SLOW_BY_S:
            return False
        recent.append(duration)
        return True

    def traces_as_notable(self) -> bool:
        return self._notable.allows()

    def traces_interval(self, number: int, trace_id: int, attributes: Attributes) -> bool:
        return self._settings.schedules(number) and self._samples(
            trace_id, names.INTERVAL, attributes
        )

    def ids(self, kind: str, number: int = 0, part: int | None = None) -> tuple[int, int]:
        """The trace and root span. A large job has one trace for each `part` of its ranks."""
        identity = self._recorder.identity
        if not identity.agreed:
            return identity.ids(kind, number, "alone", identity.rank)
        part = identity.rank // self._settings.trace_ranks if part is None else part
        trace_id, root_id = identity.ids(kind, number, part)
        # Ratio samplers read the low bits, and must treat all parts of a step alike.
        return trace_id & ~_LOW_BITS | identity.ids(kind, number)[0] & _LOW_BITS, root_id

    def lane_id(self, number: int) -> int:
        identity = self._recorder.identity
        return identity.ids("lane", number, identity.rank)[1]

    def _ask_sampler(self, number: int) -> bool:
        attributes = {**self._recorder.identity.span_attributes(), names.STEP_NUMBER: number}
        return self._samples(self.ids(names.STEP, number)[0], names.STEP, attributes)
