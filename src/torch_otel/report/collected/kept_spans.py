"""The spans of traced steps, for a timeline of the whole run."""

from __future__ import annotations

from msgspec.structs import replace

from torch_otel.model import names
from torch_otel.report.collected.otlp import Span

MOST_SPANS = 500_000
_OF_THE_WHOLE_RUN = (names.STEP_BLOCKS, names.RUN_PREFIX, names.STEP_OUTLINE)


class KeptSpans(dict[int, list[Span]]):
    """By the step number that their rank gave them. At the limit the last steps go, each as a whole."""

    def __init__(self) -> None:
        self.first_left_out: int | None = None
        self._count = 0

    def add(self, step: int, span: Span) -> None:
        if self.first_left_out is not None and step >= self.first_left_out:
            return
        own = {k: v for k, v in span.attributes.items() if not k.startswith(_OF_THE_WHOLE_RUN)}
        self.setdefault(step, []).append(replace(span, attributes=own, events=[]))
        self._count += 1
        if self._count > MOST_SPANS and len(self) > 1:
            self.first_left_out = max(self)
            self._count -= len(self.pop(self.first_left_out))
