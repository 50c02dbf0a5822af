"""Decides which of a rank's files each thing goes in. docs/reference/run-folders.md describes them.

Steps are taken off their spans, since a row costs ten times as much there. What a report can't do
without has files of its own, so that the stream of ordinary traces never pushes it out.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

from torch_otel.export.otlp_json import Json
from torch_otel.export.roll_ups import RollUps
from torch_otel.model import names, step_table


class Kind(NamedTuple):
    """One of a rank's series of files."""

    name: str
    extension: str
    share: float
    """Of `OUTPUT_LIMIT`."""
    is_replaced: bool = False
    """Whether each line takes the place of the last, so that there are two for a moment."""
    keeps_first: bool = False
    """Whether its first part, which holds the set-up, stays when the others rotate."""


METRICS = Kind("metrics", "jsonl", 0.15)
"""Metrics."""
TRACES = Kind("traces", "jsonl", 0.23, keeps_first=True)
"""Traced steps, and your own spans."""
STEPS = Kind("steps", "ndjson", 0.2)
"""A block of steps a line."""
RARE = Kind("traces.rare", "jsonl", 0.1, keeps_first=True)
"""Set-up, failures, stalls and the exit."""
ROLL_UPS = Kind("rollups", "ndjson", 0.14, is_replaced=True)
"""All steps so far, in up to 2,048 ranges, which double in length as they must."""
LATEST = Kind("traces.latest", "jsonl", 0.02, is_replaced=True)
"""The last `progress` span, with the run's totals."""
KINDS = METRICS, TRACES, STEPS, RARE, ROLL_UPS, LATEST

PARTS = 8
"""A series that rotates is cut into about this many files."""
_ROLL_UP_EVERY_BYTES = 2**15
_ERROR = (2, "2", "STATUS_CODE_ERROR")
_RARE = {
    names.SETUP,
    names.STALL,
    names.RANK_EXIT,
    names.DDP_INIT,
    names.DEVICE_ERROR,
    names.PLAN,
    names.PIPELINE_INIT,
}


class Owner(NamedTuple):
    """Whose files they are."""

    run: str
    attempt: str
    rank: int


class Line(NamedTuple):
    """Ready to be written."""

    owner: Owner
    kind: Kind
    text: bytes
    items: int
    """How many spans, steps or exports of metrics are lost with it."""

    @classmethod
    def of(cls, owner: Owner, kind: Kind, message: Json, items: int) -> Line:
        return cls(owner, kind, json.dumps(message, separators=(",", ":")).encode() + b"\n", items)


class Filing:
    """For one rank of one attempt. It touches no file."""

    def __init__(self, owner: Owner, limit: float, roll_ups: RollUps | None = None) -> None:
        """`limit` is in bytes."""
        self._owner, self._limit = owner, limit
        self._named: dict[str, str | int] = {
            "run": owner.run,
            "attempt": owner.attempt,
            "rank": owner.rank,
        }
        if owner.attempt == owner.run:
            del self._named["attempt"]
        self._prefix = step_table.encode({}, **self._named)[:-1] + b","
        self._roll_ups, self._bytes_not_rolled_up = roll_ups or RollUps(), 0
        self._steps, self._is_latest = 0, True
        self._of_the_run: dict[str, Json] = {}
        """The latest of each `pytorch.run.*`, as some are sent only when they change."""

    def lines(self, request: Json) -> Iterator[Line]:
        """For an OTLP export request, which it takes apart."""
        for resource in request["resourceSpans"]:
            for scope in resource["scopeSpans"]:
                is_ours = scope["scope"].get("name") == names.SCOPE
                by_kind: dict[Kind, list[Json]] = {}
                for span in scope["spans"]:
                    if is_ours and (
                        span["name"] == names.PROGRESS or span["name"].startswith("rank")
                    ):
                        yield from self._take_steps(span)
                    kind = _kind_of(span) if is_ours else TRACES
                    if kind is not LATEST or self._is_latest:
                        by_kind.setdefault(kind, []).append(span)
                for kind, spans in by_kind.items():
                    yield from self._fitted(
                        kind, resource, scope, spans[-1:] if kind is LATEST else spans
                    )

    def _take_steps(self, span: Json) -> Iterator[Line]:
        found = {pair["key"]: pair for pair in span["attributes"]}
        # A batch that was sent again may come after a later one.
        steps = int(found.get(names.RUN_STEPS, {"value": {}})["value"].get("intValue", self._steps))
        own = {key: pair for key, pair in found.items() if key.startswith(names.RUN_PREFIX)}
        self._of_the_run = (
            self._of_the_run | own if steps >= self._steps else own | self._of_the_run
        )
        self._steps = max(steps, self._steps)
        if span["name"] == names.PROGRESS:
            self._is_latest = steps == self._steps
        listed = found.pop(names.STEP_BLOCKS, {"value": {"arrayValue": {"values": []}}})
        span["attributes"] = list(
            (found | self._of_the_run if span["name"] == names.PROGRESS else found).values()
        )
        for value in listed["value"]["arrayValue"]["values"]:
            text = value["stringValue"].encode()
            try:
                block = step_table.decode(text)
            except ValueError:  # the SDK has cut it, and the report will tell of that
                span["attributes"].append(listed)
                return
            self._roll_ups.add(block)
            text = self._prefix + text.partition(b",")[2] + b"\n"
            yield Line(self._owner, STEPS, text, len(block.step))
            self._bytes_not_rolled_up += len(text)
            if self._bytes_not_rolled_up >= min(
                _ROLL_UP_EVERY_BYTES, self._limit * STEPS.share / 2
            ):
                self._bytes_not_rolled_up = 0
                text = self._roll_ups.encoded(int(self._limit * ROLL_UPS.share), **self._named)
                yield Line(self._owner, ROLL_UPS, text + b"\n", 0)

    def _fitted(self, kind: Kind, resource: Json, scope: Json, spans: list[Json]) -> Iterator[Line]:
        request = {"resourceSpans": [{**resource, "scopeSpans": [{**scope, "spans": spans}]}]}
        line = Line.of(self._owner, kind, request, len(spans))
        if len(spans) == 1 or len(line.text) <= self._limit * kind.share / PARTS:
            yield line
        else:
            for half in (spans[: len(spans) // 2], spans[len(spans) // 2 :]):
                yield from self._fitted(kind, resource, scope, half)


def _kind_of(span: Json) -> Kind:
    if span["name"] == names.PROGRESS:
        return LATEST
    return RARE if span["name"] in _RARE or span["status"].get("code") in _ERROR else TRACES
