"""Findings and runs as spans, attributes and metric points. Pure functions."""

from __future__ import annotations

import string
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from torch_otel.live.tracker import Change, Tracker, Verdict
from torch_otel.model import names, ranks
from torch_otel.model.identity import Identity
from torch_otel.process.metrics.series import Point
from torch_otel.process.spans.writer import span_context
from torch_otel.report import words
from torch_otel.report.present import fleet
from torch_otel.version import __version__

SCOPE = InstrumentationScope(names.SCOPE, __version__)


def resource(service: str | None) -> Resource:
    return Resource({"service.name": service or "unknown_service"})


def span(change: Change, now_ns: int) -> ReadableSpan:
    """Its ids follow from what it is, so one that is sent again is the same span."""
    finding, identity = change.finding, Identity(change.attempt_id)
    trace_id, opening_id = identity.ids("finding", finding["id"], change.episode)
    is_open = change.state == "open"
    span_id = opening_id if is_open else identity.ids("closed", finding["id"], change.episode)[1]
    is_fault = finding["kind"] != "bottleneck"
    return ReadableSpan(
        f"finding: {finding['kind']}",
        span_context(trace_id, span_id),
        None if is_open else span_context(trace_id, opening_id),
        resource(change.job["service"]),
        attributes(change),
        links=[trace.Link(span_context(*ids)) for ids in _valid(change.links)],
        status=trace.Status(trace.StatusCode.ERROR, finding["summary"])
        if is_fault
        else trace.Status(),
        start_time=now_ns - 10**6,  # Jaeger draws nothing for a span with no length
        end_time=now_ns,
        instrumentation_scope=SCOPE,
    )


def attributes(change: Change) -> dict[str, Any]:
    finding = change.finding
    own = {
        key: finding.get(key)
        for key in ("id", "kind", "cause", "pattern", "summary", "advice", "share", "hosts")
    }
    own |= {"ranks": ranks.pack(finding["ranks"]), "state": change.state, "episode": change.episode}
    where = finding["where"] or {}
    if "file" not in where:
        where = next((where[str(rank)] for rank in finding["ranks"] if str(rank) in where), {})
    found = {
        **{names.FINDING + key: value for key, value in own.items()},
        names.RUN_ID: change.run_id,
        names.ATTEMPT_ID: change.attempt_id,
        names.JOB_NAME: change.job["name"],
        names.JOB_ID: change.job["id"],
        names.CODE_FILE: where.get("file"),
        names.CODE_LINE: where.get("line"),
        names.CODE_FUNCTION: where.get("function"),
    }
    return {name: value for name, value in found.items() if value is not None}


def points(verdict: Verdict, tracker: Tracker) -> Iterator[Point]:
    run = {names.RUN_ID: verdict.report["run_id"]}
    for change in tracker.told.values():
        finding, is_open = change.finding, change.state == "open"
        labels = {**run, **{names.FINDING + key: finding[key] for key in ("kind", "cause")}}
        for host in finding["hosts"][: words.SEVERAL] or [None]:
            named = {**labels, names.HOST: host} if host else labels
            yield names.FINDING_ACTIVE, int(is_open), named
            if finding["share"] is not None:
                yield names.FINDING_COST, finding["share"] * is_open, named
    if verdict.card["goodput"] is not None:
        yield names.GOODPUT, verdict.card["goodput"], run
    for part, seconds in fleet.wasted(verdict.report).items():
        yield names.WASTED, seconds, {**run, names.BUDGET_PART: part}


def _valid(links: list[list[str]]) -> Iterator[tuple[int, int]]:
    for trace_id, span_id in links:
        if (len(trace_id), len(span_id)) == (32, 16) and set(trace_id + span_id) <= set(
            string.hexdigits
        ):
            yield int(trace_id, 16), int(span_id, 16)
