"""OTLP JSON. Protobuf's own JSON differs (base64 ids), and the official encoder pins the SDK."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.metrics.export import MetricsData
from opentelemetry.sdk.trace import ReadableSpan

from torch_otel.process.own_threads import Slices

Json = dict[str, Any]


def encode_spans(spans: Sequence[ReadableSpan]) -> Json:
    """Written out, since going through protobuf costs several times as much per span."""
    resources: dict[int, tuple[Any, dict[Any, list[Json]]]] = {}
    slices = Slices()
    for span in spans:
        slices.rest_if_due()
        scopes = resources.setdefault(id(span.resource), (span.resource, {}))[1]
        scopes.setdefault(span.instrumentation_scope, []).append(_span(span))
    return {
        "resourceSpans": [
            {
                "resource": {"attributes": _attributes(resource.attributes)},
                "scopeSpans": [
                    {
                        "scope": {"name": scope.name, "version": scope.version or ""}
                        if scope
                        else {},
                        "spans": encoded,
                    }
                    for scope, encoded in scopes.items()
                ],
            }
            for resource, scopes in resources.values()
        ]
    }


def encode_metrics(data: MetricsData) -> Json:
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics

    encoded: Json = MessageToDict(encode_metrics(data), use_integers_for_enums=True)
    _ids_to_hex(encoded)
    return encoded


def _ids_to_hex(node: object) -> None:
    if isinstance(node, list):
        for child in node:
            _ids_to_hex(child)
    elif isinstance(node, dict):
        for key, child in node.items():
            if key in ("traceId", "spanId"):
                node[key] = base64.b64decode(child).hex()
            elif key != "attributes":
                _ids_to_hex(child)


def _span(span: ReadableSpan) -> Json:
    encoded = {
        **_ids(span.context),
        "name": span.name,
        "kind": span.kind.value + 1,
        "startTimeUnixNano": str(span.start_time),
        "endTimeUnixNano": str(span.end_time),
        "attributes": _attributes(span.attributes),
        "status": {"code": span.status.status_code.value} if not span.status.is_unset else {},
    }
    if span.status.description:
        encoded["status"]["message"] = span.status.description
    optional = {
        "parentSpanId": span.parent and f"{span.parent.span_id:016x}",
        "events": [
            {
                "timeUnixNano": str(e.timestamp),
                "name": e.name,
                "attributes": _attributes(e.attributes),
            }
            for e in span.events
        ],
        "links": [{**_ids(k.context), "attributes": _attributes(k.attributes)} for k in span.links],
        "droppedAttributesCount": span.dropped_attributes,
        "droppedEventsCount": span.dropped_events,
        "droppedLinksCount": span.dropped_links,
    }
    encoded.update((key, value) for key, value in optional.items() if value)
    return encoded


def _ids(context: Any) -> Json:
    ids = {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}"}
    return {**ids, "traceState": context.trace_state.to_header()} if context.trace_state else ids


def _attributes(attributes: Mapping[str, Any] | None) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()]


def _value(value: object) -> Json:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(int(value))}
    if isinstance(value, float):
        if math.isfinite(value):
            return {"doubleValue": value}
        return {
            "doubleValue": "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        }
    if isinstance(value, bytes):
        return {"bytesValue": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"kvlistValue": {"values": _attributes(value)}}
    if isinstance(value, Sequence):
        return {"arrayValue": {"values": [_value(each) for each in value]}}
    return {}
