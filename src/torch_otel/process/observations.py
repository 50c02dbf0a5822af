"""What the checks and profiles have found so far, for the next span that is exported."""

from __future__ import annotations

import json
from typing import Any

from torch_otel.model import names
from torch_otel.model.records import Attributes, Observed, Place
from torch_otel.process.text import scrubbing


class Observations:
    """A kind is sent when it has changed, and once more at the exit. Only our thread uses it."""

    def __init__(self, *, with_code: bool) -> None:
        self._with_code = with_code
        self._latest: dict[str, Observed] = {}
        self._unsent: set[str] = set()

    def add(self, record: Observed) -> None:
        self._latest[record.kind] = record
        self._unsent.add(record.kind)

    def close(self) -> None:
        self._unsent.update(self._latest)

    def attributes(self) -> Attributes:
        unsent, self._unsent = self._unsent, set()
        return {
            names.RUN_OBSERVED + kind: [
                json.dumps({key: self._outgoing(value) for key, value in entry.items()})
                for entry in self._latest[kind].entries or [{}]  # a backend may drop an empty list
            ]
            for kind in unsent
        }

    def _outgoing(self, value: Any) -> Any:
        if isinstance(value, Place):
            return scrubbing.place(value, with_code=self._with_code)
        return scrubbing.outgoing(value) if isinstance(value, str) else value
