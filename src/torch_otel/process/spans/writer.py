"""Writes planned spans through the user's tracer, with our ids and explicit times."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.clock import Clock, read_epoch_ns
from torch_otel.model.records import Attributes, Failure
from torch_otel.process import sdk_internals
from torch_otel.process.text import scrubbing
from torch_otel.version import __version__

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
MOST_EVENTS = 100


@dataclass(slots=True)
class Planned:
    """A span that is ready to write. Its times are on the host's clock."""

    name: str
    trace_id: int
    span_id: int
    parent_id: int
    start: float
    end: float
    attributes: Attributes
    failure: Failure | None = None
    forced: bool = False
    """Written even if the sampler would pass over this trace, unless it passes over all."""
    links: Sequence[tuple[int, int]] = ()
    events: Sequence[tuple[str, Attributes]] = ()
    omitted_events_attribute: str | None = None


def span_context(trace_id: int, span_id: int) -> trace.SpanContext:
    return trace.SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)


class _PlannedIds(IdGenerator):
    """The SDK's own generator draws from the global `random`, which is the job's."""

    planned = (0, 0)

    def generate_trace_id(self) -> int:
        return self.planned[0]

    def generate_span_id(self) -> int:
        return self.planned[1]


class SpanWriter:
    """Only our thread writes with it. The training thread may ask what the sampler says."""

    def __init__(
        self, provider: trace.TracerProvider | None, clock: Clock, epoch_ns: int = 0
    ) -> None:
        """`epoch_ns` is an earlier reading of the clock's, which it may since have been set back from."""
        self._provider, self._clock = provider, clock
        self._ids = _PlannedIds()
        self._random = random.Random()
        self._tracers: tuple[Any, Any] | None = None
        self._epoch_ns = self._latest_epoch_ns = epoch_ns

    @property
    def provider(self) -> trace.TracerProvider:
        return self._provider or trace.get_tracer_provider()

    def new_id(self, bits: int = 64) -> int:
        return self._random.getrandbits(bits) or 1

    def samples(self, trace_id: int, name: str, attributes: Attributes) -> bool:
        """What the user's sampler says of a root."""
        tracer = self._resolve()[0]
        if (sampler := sdk_internals.sampler_of(tracer)) is None:
            return not isinstance(tracer, trace.NoOpTracer | trace.ProxyTracer)
        return _samples(sampler, trace_id, name, attributes)

    def read_clock(self) -> None:
        """Follow the wall clock when it is set, but not the jitter of reading it."""
        epoch_ns = read_epoch_ns(self._clock)
        if abs(epoch_ns - self._epoch_ns) > 20_000_000:
            self._epoch_ns, self._latest_epoch_ns = epoch_ns, max(epoch_ns, self._latest_epoch_ns)

    def write(self, plan: Planned) -> None:
        tracer = self._resolve()[plan.forced]
        parent = Context()
        if plan.parent_id:
            above = trace.NonRecordingSpan(span_context(plan.trace_id, plan.parent_id))
            parent = trace.set_span_in_context(above, parent)
        attributes, events = scrubbing.attributes(plan.attributes), plan.events
        if plan.omitted_events_attribute:
            room = min(MOST_EVENTS, sdk_internals.event_limit(tracer) - bool(plan.failure))
            events = events[: max(room, 0)]
            attributes = {
                **attributes,
                plan.omitted_events_attribute: len(plan.events) - len(events),
            }
        if shift := self._epoch_ns - self._latest_epoch_ns:
            attributes = {**attributes, names.CLOCK_SHIFT: shift}
        if plan.failure:
            attributes = {**attributes, names.ERROR_TYPE: plan.failure.type}
        self._ids.planned = plan.trace_id, plan.span_id
        end = self._wall(plan.end)
        span = tracer.start_span(
            scrubbing.outgoing(plan.name),
            parent,
            attributes=attributes,
            links=[trace.Link(span_context(*ids)) for ids in plan.links],
            start_time=self._wall(plan.start),
        )
        if plan.omitted_events_attribute:
            _count_cuts(attributes, getattr(span, "attributes", attributes))
        for name, details in events:
            span.add_event(name, scrubbing.attributes(details), end)
        if plan.failure:
            message = scrubbing.outgoing(plan.failure.message, "message")
            span.set_status(trace.StatusCode.ERROR, message)
            exception = {
                "exception.type": plan.failure.type,
                "exception.message": message,
                "exception.stacktrace": scrubbing.traceback(plan.failure),
            }
            span.add_event("exception", exception, end)
        span.end(end)

    def _wall(self, seconds: float) -> int:
        return self._epoch_ns + int(seconds * 1e9)

    def _resolve(self) -> tuple[Any, Any]:
        """The ordinary and the forcing tracer. The user may set a provider after we start."""
        if self._tracers is not None:
            return self._tracers
        tracer: Any = sdk_internals.get_tracer(self.provider, names.SCOPE, __version__)
        if isinstance(tracer, trace.ProxyTracer):
            return tracer, tracer
        forcing = tracer = sdk_internals.tracer_with(tracer, id_generator=self._ids)
        sampler = sdk_internals.sampler_of(tracer)
        # Ratio samplers accept one end of the id range or the other.
        if sampler and any(_samples(sampler, id_, names.STEP, {}) for id_ in (1, 2**128 - 1)):
            forcing = sdk_internals.tracer_with(tracer, sampler=ALWAYS_ON)
        self._tracers = tracer, forcing
        return self._tracers


def _samples(sampler: Any, trace_id: int, name: str, attributes: Attributes) -> bool:
    result = sampler.should_sample(
        Context(), trace_id, name, trace.SpanKind.INTERNAL, attributes, ()
    )
    return bool(result.decision.is_sampled())


def _count_cuts(given: Attributes, kept: Mapping[str, Any]) -> None:
    """The SDK cuts at the user's limits without a word."""
    as_kept = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    texts = {name for name, value in as_kept.items() if isinstance(value, str | tuple)}
    cut = sum(name not in kept or (name in texts and kept[name] != as_kept[name]) for name in given)
    if cut:
        guard.dropped["attributes"] += cut
        guard.warn_once("the SDK's span limits (OTEL_*_LIMIT) cut attributes from a span of ours")
