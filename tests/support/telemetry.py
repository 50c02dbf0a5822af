"""Reads telemetry back, with none of the product's code."""

import functools
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.blocks import column_of

COLLECTIVE = "pytorch.collective."


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str | None
    start: int
    end: int
    attributes: dict
    error: str | None = None
    events: list = field(default_factory=list)
    links: list = field(default_factory=list)
    service: str | None = None

    def __getitem__(self, name):
        """An attribute, with or without its usual prefix."""
        for prefix in ("", "pytorch.", COLLECTIVE, "torchrec."):
            if prefix + name in self.attributes:
                return self.attributes[prefix + name]
        raise KeyError(f"{name} not in {sorted(self.attributes)}")

    def get(self, name):
        try:
            return self[name]
        except KeyError:
            return None

    @property
    def seconds(self):
        return (self.end - self.start) / 1e9


@dataclass
class Point:
    name: str
    attributes: dict
    value: float
    """Of a histogram, the sum."""
    count: int | None = None
    buckets: list | None = None
    process: str = ""


class Telemetry:
    def __init__(self, documents):
        self.spans, self._documents, self._run = [], list(documents), None
        self._filed_blocks = []
        for _, document in self._documents:
            for resource in document.get("resourceSpans", ()):
                service = _attributes(resource.get("resource", {})).get("service.name")
                self.spans += [
                    _span(s, service) for scope in resource["scopeSpans"] for s in scope["spans"]
                ]
        self.spans.sort(key=lambda span: span.start)
        self._by_id = {(span.trace, span.id): span for span in self.spans}

    @classmethod
    def read(cls, folder, run=None):
        """With `run`, only its own points. Tests poll this, so metrics are parsed when asked for."""

        def documents(lines):
            return ((process, json.loads(line)) for process, line in lines)

        def lines(signal):
            return [
                (path.name.rsplit(".", 3)[0], line)
                for path in sorted(Path(folder).rglob(f"rank*.{signal}.*json*"))
                for line in path.read_text().splitlines(keepends=True)
                if line.endswith("\n")
            ]

        telemetry = cls(documents(lines("traces")))
        telemetry._documents, telemetry._run = documents(lines("metrics")), run
        telemetry._filed_blocks = [line for _, line in lines("steps")]
        return telemetry

    def column(self, name, rank=0):
        """Of the step table, from a folder's files or from spans."""
        blocks = [text for text in self._filed_blocks if json.loads(text)["rank"] == rank]
        own = (span for span in self.spans if span.get("rank") == rank)
        return column_of(blocks + [t for span in own for t in span.get("steps.blocks") or ()], name)

    @functools.cached_property
    def points(self):
        latest = {
            (process, point.name, json.dumps(point.attributes, sort_keys=True)): point
            for process, document in self._documents
            for point in _points(document, process)
            if self._run in (None, point.attributes.get("pytorch.run.id"))
        }
        return list(latest.values())

    @property
    def of_ranks(self):
        """Without the findings, which a server may have added."""
        return [span for span in self.spans if not span.name.startswith("finding: ")]

    def named(self, name, **wanted):
        return [s for s in self.spans if s.name == name and _matches(s, wanted)]

    def one(self, name, **wanted):
        (span,) = self.named(name, **wanted)
        return span

    def collectives(self, **wanted):
        return [s for s in self.spans if s.get("operation") and _matches(s, wanted)]

    def steps(self, rank=0):
        """A rank's lanes in step traces."""
        return [s for s in self.named(f"rank {rank}") if s.get("step.number") is not None]

    def step_values(self, name, rank=0):
        return [lane.get(name) for lane in self.steps(rank)]

    def parent(self, span):
        return self._by_id.get((span.trace, span.parent))

    def root(self, span):
        return self.root(self.parent(span)) if span.parent else span

    def children(self, span):
        return [s for s in self.spans if (s.trace, s.parent) == (span.trace, span.id)]

    def metric(self, name, /, **wanted):
        """Keywords match the last word of an attribute's name."""
        return [
            point
            for point in self.points
            if point.name == name
            and wanted.items()
            <= {k.rpartition(".")[2]: v for k, v in point.attributes.items()}.items()
        ]

    def total(self, name, /, **wanted):
        return sum(point.value for point in self.metric(name, **wanted))

    def count(self, name, /, **wanted):
        return sum(point.count for point in self.metric(name, **wanted))

    def assert_whole(self):
        ours = [span for span in self.of_ranks if "pytorch.run.id" in span.attributes]
        assert ours
        assert [i for i, n in Counter(span.id for span in self.spans).items() if n > 1] == []
        assert [span.name for span in self.spans if span.parent and not self.parent(span)] == []
        assert all(type(span["rank"]) is int and span.end >= span.start for span in ours)


def _matches(span, wanted):
    return all(span.get({"step": "step.number"}.get(k, k)) == v for k, v in wanted.items())


def _span(span, service):
    status = span.get("status", {})
    return Span(
        span["name"],
        span["traceId"],
        span["spanId"],
        span.get("parentSpanId") or None,
        int(span["startTimeUnixNano"]),
        int(span["endTimeUnixNano"]),
        _attributes(span),
        status.get("message", "") if status.get("code") == 2 else None,
        [(event["name"], _attributes(event)) for event in span.get("events", ())],
        [(link["traceId"], link["spanId"]) for link in span.get("links", ())],
        service,
    )


def _points(document, process):
    for resource in document.get("resourceMetrics", ()):
        for metric in (m for scope in resource["scopeMetrics"] for m in scope["metrics"]):
            for point in (metric.get("sum") or metric.get("gauge") or metric["histogram"])[
                "dataPoints"
            ]:
                value = point.get("sum", point.get("asDouble", int(point.get("asInt", 0))))
                buckets = [int(count) for count in point.get("bucketCounts", ())]
                yield Point(
                    metric["name"], _attributes(point), value, sum(buckets), buckets, process
                )


def _attributes(holder):
    return {pair["key"]: _value(pair["value"]) for pair in holder.get("attributes", ())}


def _value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(each) for each in content.get("values", ())]
    return int(content) if kind == "intValue" else content
