"""Takes an OTLP export request apart into spans in OTLP JSON, which is what run folders hold."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from torch_otel.export.otlp_json import Json
from torch_otel.model import names
from torch_otel.report.errors import MALFORMED, InputError


class Batch(NamedTuple):
    """Spans of ours from one resource."""

    resource: Json
    spans: list[Json]


def batches(body: bytes, *, is_json: bool) -> list[Batch]:
    """Other spans are left out. Raises `InputError` for a request that isn't OTLP."""
    try:
        return list(_from_json(json.loads(body)) if is_json else _from_protobuf(body))
    except (DecodeError, *MALFORMED) as error:
        form = "JSON" if is_json else "protobuf"
        raise InputError(f"not an OTLP export request in {form}: {error!r}"[:300]) from None


def _from_json(request: Json) -> Iterator[Batch]:
    for resource in request.get("resourceSpans") or ():
        spans = [
            {**span, "status": dict(span.get("status") or {})}
            for scope in resource.get("scopeSpans") or ()
            for span in scope.get("spans") or ()
            if any(pair["key"] == names.RUN_ID for pair in span.get("attributes") or ())
        ]
        yield Batch(dict(resource.get("resource") or {}), spans)


def _from_protobuf(body: bytes) -> Iterator[Batch]:
    for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        spans = [
            _span(span)
            for scope in resource.scope_spans
            for span in scope.spans
            if any(pair.key == names.RUN_ID for pair in reversed(span.attributes))
        ]
        yield Batch({"attributes": _attributes(resource.resource.attributes)}, spans)


def _span(span: Any) -> Json:
    """Written out, since protobuf's own conversion is several times slower, and has ids in base64."""
    found = {
        "traceId": span.trace_id.hex(),
        "spanId": span.span_id.hex(),
        "name": span.name,
        "kind": span.kind,
        "startTimeUnixNano": str(span.start_time_unix_nano),
        "endTimeUnixNano": str(span.end_time_unix_nano),
        "attributes": _attributes(span.attributes),
        "status": {"code": code, "message": span.status.message}
        if (code := span.status.code)
        else {},
    }
    optional = {
        "parentSpanId": span.parent_span_id.hex(),
        "events": [
            {
                "timeUnixNano": str(e.time_unix_nano),
                "name": e.name,
                "attributes": _attributes(e.attributes),
            }
            for e in span.events
        ],
        "links": [{"traceId": k.trace_id.hex(), "spanId": k.span_id.hex()} for k in span.links],
    }
    return found | {key: value for key, value in optional.items() if value}


def _attributes(pairs: Any) -> list[Json]:
    return [{"key": pair.key, "value": _value(pair.value)} for pair in pairs]


def _value(value: Any) -> Json:
    kind = value.WhichOneof("value")
    if kind == "string_value":
        return {"stringValue": value.string_value}
    if kind == "int_value":
        return {"intValue": str(value.int_value)}
    if kind == "double_value":
        number = value.double_value
        return {"doubleValue": number if math.isfinite(number) else json.dumps(number)}
    if kind == "bool_value":
        return {"boolValue": value.bool_value}
    if kind == "array_value":
        return {"arrayValue": {"values": list(map(_value, value.array_value.values))}}
    if kind == "kvlist_value":
        return {"kvlistValue": {"values": _attributes(value.kvlist_value.values)}}
    return {"bytesValue": base64.b64encode(value.bytes_value).decode()} if kind else {}
