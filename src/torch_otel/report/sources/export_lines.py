"""Decodes the usual line of a file, one OTLP export request or one block of steps.

msgspec is strict. It refuses NaN, lone surrogates and much else that Python's own parser reads, and
those lines are left to that parser and `otlp.spans`. For any line that both read, they must agree.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import msgspec

from torch_otel.model import names, step_table
from torch_otel.model.step_table import Block
from torch_otel.report.collected import otlp
from torch_otel.report.collected.otlp import Span
from torch_otel.report.errors import MALFORMED


class _Status(msgspec.Struct, gc=False):
    code: int | str = 0
    message: str = ""


class _Span(msgspec.Struct, rename="camel", gc=False):
    name: str
    trace_id: str
    span_id: str
    start_time_unix_nano: int | str
    end_time_unix_nano: int | str
    parent_span_id: str = ""
    attributes: list[msgspec.Raw] = []
    status: _Status | None = None
    events: list[Any] = []


class _Scope(msgspec.Struct, gc=False):
    spans: list[_Span] = []


class _Resource(msgspec.Struct, rename="camel", gc=False):
    scope_spans: list[_Scope] = []
    resource: Any = None


class _Request(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    resource_spans: list[_Resource]


_decode_request = msgspec.json.Decoder(_Request).decode
_BLOCK_START = f'{{"format":{names.FORMAT_VERSION},"run":'
_decode_any = msgspec.json.Decoder().decode


def decode(line: str) -> Sequence[Span | Block] | None:
    """What the line has of ours, or None if it is not well-formed."""
    try:
        if line.startswith(_BLOCK_START):
            return [step_table.decode(line)]
        return [
            _convert(span, found, service)
            for resource in _decode_request(line).resource_spans
            for service in [otlp.service_of(resource.resource)]
            for scope in resource.scope_spans
            for span in scope.spans
            if names.RUN_ID in (found := dict(map(_attribute, map(bytes, span.attributes))))
            and names.RANK in found
        ]
    except MALFORMED:
        return None


@functools.lru_cache(maxsize=2048)
def _attribute(text: bytes) -> tuple[str, Any]:
    """Most attributes repeat from span to span, so each distinct one is decoded once."""
    return otlp.attribute(_decode_any(text))


def _convert(span: _Span, attributes: dict[str, Any], service: str) -> Span:
    status = span.status
    return Span(
        span.name,
        span.trace_id,
        span.span_id,
        span.parent_span_id,
        int(span.start_time_unix_nano),
        int(span.end_time_unix_nano),
        attributes,
        status.message if status is not None and status.code in otlp.ERROR_CODES else None,
        span.events,
        service,
    )
