"""Our spans, out of OTLP JSON documents, and the blocks of steps that lie beside them in a folder."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from torch_otel.model import names, step_table
from torch_otel.model.step_table import Block
from torch_otel.report.collected import value_types


class Span(msgspec.Struct, gc=False):
    """One of our spans. Times are nanoseconds on the clock of the host that wrote it."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    attributes: dict[str, Any]
    error: str | None
    """The status message, if it failed."""
    events: list[Any]
    service: str = ""

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9 if self.end > self.start else 0.0

    @property
    def on_side_thread(self) -> bool:
        """Whether it is the work of a thread that doesn't drive the steps."""
        return names.THREAD_NAME in self.attributes

    @property
    def stack(self) -> str:
        """Of the exception that it failed with."""
        found = (attributes(event).get("exception.stacktrace") for event in self.events)
        return str(next(filter(None, found), ""))


ERROR_CODES = (2, "2", "STATUS_CODE_ERROR")
_FROM_CLOCKS = (names.RUN_TIME, names.RUN_DURATION)
"""We never write NaN or infinity for these or in our own lists, and taking one for 0 would mislead."""
_SIGNALS = {"resourceSpans", "resourceMetrics", "resourceLogs", "resourceProfiles"}


def items(document: Any) -> Iterator[Span | Block]:
    if isinstance(document, dict) and {"format", "run"} <= document.keys():
        check_format(document["format"])
        yield step_table.from_object(document)
    else:
        yield from spans(document)


def check_format(version: int) -> None:
    if version > names.FORMAT_VERSION:
        raise ValueError(f"format {version} is from a newer torch-otel; upgrade this one")


def spans(document: Any) -> Iterator[Span]:
    """Raises one of `errors.MALFORMED` where the document isn't OTLP."""
    if isinstance(document, list):
        for each in document:
            yield from spans(each)
        return
    if not isinstance(document, dict):
        raise ValueError(f"a JSON {type(document).__name__} where an object should be")
    document = document.get("result", document)  # as Jaeger's API wraps it
    if document and _SIGNALS.isdisjoint(document):
        hint = "; for Jaeger's own format, give its URL instead" if "data" in document else ""
        raise ValueError(f'an object with no "resourceSpans"{hint}')
    for resource in document.get("resourceSpans") or ():
        service = service_of(resource.get("resource"))
        for scope in resource.get("scopeSpans") or ():
            for span in scope.get("spans") or ():
                keys = {pair["key"] for pair in span.get("attributes") or ()}
                if names.RUN_ID in keys and names.RANK in keys:
                    status = span.get("status")
                    failed = status and status.get("code") in ERROR_CODES
                    yield Span(
                        str(span["name"]),
                        span["traceId"],
                        span["spanId"],
                        span.get("parentSpanId") or "",
                        int(span["startTimeUnixNano"]),
                        int(span["endTimeUnixNano"]),
                        attributes(span),
                        str(status.get("message", "")) if failed else None,
                        span.get("events") or [],
                        service,
                    )


def service_of(resource: Any) -> str:
    named = (p for p in (resource or {}).get("attributes") or () if p["key"] == "service.name")
    return str(next((attribute(pair)[1] for pair in named), ""))


def attributes(holder: Any) -> dict[str, Any]:
    return dict(map(attribute, holder.get("attributes") or ()))


def attribute(pair: dict[str, Any]) -> tuple[str, Any]:
    name = pair["key"]
    try:
        value = _value_of(pair.get("value") or {}, name)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} is {repr(pair['value'])[:60]}, not a number") from None
    return name, value_types.typed(name, value)


def _value_of(value: dict[str, Any], name: str, *, listed: bool = False) -> Any:
    if "doubleValue" in value:
        number = float(value["doubleValue"])
        if math.isfinite(number):
            return number
        if name.startswith(_FROM_CLOCKS) or (listed and name.startswith("pytorch.")):
            raise ValueError
        return 0.0
    if "intValue" in value:
        whole = value["intValue"]
        return whole if type(whole) is float else int(whole)  # 1.5 must not pass for 1
    if "stringValue" in value:
        return value["stringValue"]
    if "arrayValue" in value:
        return [
            _value_of(each, name, listed=True) for each in value["arrayValue"].get("values") or ()
        ]
    return value.get("boolValue")
