"""The spans to draw, by step. They are kept for a run's first steps and its last."""

from __future__ import annotations

from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report.collected.otlp import Span

_FIRST_STEPS, _LAST_STEPS = 20, 40
_MOST_BARS = 200_000


class Bar(NamedTuple):
    """A span to draw. Its times are nanoseconds on its own rank's clock."""

    rank: int
    name: str
    start: int
    end: int
    detail: str
    microbatch: int | None
    ids: tuple[str, str] | None = None
    """Of a `rank N` span or a stall, its trace and itself."""


class Timelines(dict[int, list[Bar]]):
    """Bars by the step number that their rank gave them. Its size is bounded, whatever the run's."""

    def __init__(self) -> None:
        self._bars = 0
        self._left_out = range(0)

    def add(self, step: int, rank: int, span: Span, detail: str = "") -> None:
        if step in self._left_out and step not in self:
            return
        if step not in self:
            self[step] = []
            if len(self) > _FIRST_STEPS + _LAST_STEPS:
                leaving = sorted(self)[_FIRST_STEPS]
                self._left_out = widened(self._left_out, leaving)
                self._bars -= len(self.pop(leaving))
        if step in self and self._bars < _MOST_BARS:
            self._bars += 1
            microbatch = span.attributes.get(names.MICROBATCH)
            ids = (
                (span.trace_id, span.span_id)
                if span.name in (names.lane(rank), names.STALL)
                else None
            )
            self[step].append(Bar(rank, span.name, span.start, span.end, detail, microbatch, ids))


def widened(steps: range, step: int) -> range:
    return (
        range(min(steps.start, step), max(steps.stop, step + 1)) if steps else range(step, step + 1)
    )
