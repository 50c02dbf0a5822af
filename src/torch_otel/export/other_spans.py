"""The spans of the job and its libraries. Only because of us do they reach our exporters."""

from __future__ import annotations

from collections.abc import Sequence

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, Status

from torch_otel.model import names, settings
from torch_otel.process.text import scrubbing


def is_ours(span: ReadableSpan) -> bool:
    return span.instrumentation_scope is not None and span.instrumentation_scope.name == names.SCOPE


def scrubbed(spans: Sequence[ReadableSpan]) -> list[ReadableSpan]:
    """Ours were scrubbed as they were written."""
    as_they_are = settings.export_text == "all"
    return [span if as_they_are or is_ours(span) else _scrub(span) for span in spans]


def _scrub(span: ReadableSpan) -> ReadableSpan:
    why = span.status.description
    return ReadableSpan(
        scrubbing.outgoing(span.name),
        span.context,
        span.parent,
        span.resource,
        scrubbing.attributes(span.attributes or {}),
        [
            Event(scrubbing.outgoing(e.name), scrubbing.attributes(e.attributes or {}), e.timestamp)
            for e in span.events
        ],
        [Link(link.context, scrubbing.attributes(link.attributes or {})) for link in span.links],
        span.kind,
        status=Status(span.status.status_code, why and scrubbing.outgoing(why, "message")),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
