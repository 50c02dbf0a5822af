"""Counts checkpoints, evaluations and compilations by the line that they come from."""

from __future__ import annotations

import json
from typing import Any

from torch_otel.model import names
from torch_otel.model.records import Attributes, Place
from torch_otel.process.text import scrubbing
from torch_otel.process.work import Work

_MOST_COUNTED = 32
_MOST_LISTED = 8


class Interruptions:
    """Those since the first step. Only our thread uses it."""

    def __init__(self, *, with_code: bool) -> None:
        self._with_code = with_code
        self._entries: dict[tuple[object, ...], dict[str, Any]] = {}

    def add(self, work: Work, *, in_background: bool) -> None:
        found = work.attributes or {}
        place, api = Place.of(found), found.get(names.CHECKPOINT_API)
        key = work.name, api, place, in_background
        if key not in self._entries:
            if len(self._entries) >= _MOST_COUNTED:
                del self._entries[min(self._entries, key=lambda k: self._entries[k]["seconds"])]
            self._entries[key] = {
                "name": work.name,
                "api": api,
                "background": in_background,
                "calls": 0,
                "seconds": 0.0,
                "place": scrubbing.place(place, with_code=self._with_code) if place else None,
            }
        entry = self._entries[key]
        entry["calls"] += 1
        entry["seconds"] += work.end - work.start
        if guard := found.get(names.COMPILE_GUARD):
            entry["guard"] = scrubbing.outgoing(guard, "guard") or None

    def attributes(self) -> Attributes:
        longest = sorted(self._entries.values(), key=lambda entry: -entry["seconds"])[:_MOST_LISTED]
        return {names.RUN_INTERRUPTIONS: list(map(json.dumps, longest))} if longest else {}
