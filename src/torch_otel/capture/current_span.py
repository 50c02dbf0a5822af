"""Makes a traced step the active span, so that the job's log lines and spans carry its trace id."""

from __future__ import annotations

from opentelemetry import context, trace


class DetectedStep(trace.NonRecordingSpan):
    """Its bounds fall anywhere in the job's code, so it may end inside a span of the job's.

    That span then restores this one as it ends. So this one goes blank at its own end.
    """

    def __init__(self, lane: trace.SpanContext) -> None:
        """Only where the job has no active span of its own."""
        super().__init__(lane)
        self._before, self._is_over = context.get_current(), False
        context.attach(trace.set_span_in_context(self))

    def get_span_context(self) -> trace.SpanContext:
        return trace.INVALID_SPAN_CONTEXT if self._is_over else super().get_span_context()

    def close(self) -> None:
        self._is_over = True
        own = trace.set_span_in_context(self, self._before)
        if context.get_current() == own:  # no token, since this may be another asyncio task
            context.attach(self._before)
