"""Torch's own wait counters, C++ and Python, read in process at each collection. torch 2.13+."""

from __future__ import annotations

import json

import torch

from torch_otel.probe import (
    Probe,
    count_dropped,
    guarded,
)

MOST_NAMES = 24
"""Three series each. A quarter is kept for compilation, which starts after the rest."""
_HANDLER = "wait_counter_values"


def install(probe: Probe) -> None:
    c10d = getattr(torch._C, "_distributed_c10d", None)
    if c10d is None or _HANDLER not in getattr(c10d, "_get_handler_names", list)():
        probe.patches.missing.append(_HANDLER)  # expected of older versions, so no warning
        return

    class Request(c10d._Request):  # type: ignore[name-defined,misc]
        def body(self) -> str:
            return ""

        def params(self) -> dict[str, str]:
            return {}

    class Response(c10d._Response):  # type: ignore[name-defined,misc]
        content = "{}"

        def set_content(self, content: str, content_type: str) -> None:
            self.content = content

        def set_status(self, status: int) -> None:
            """There is no HTTP reply to set it on."""

    def values() -> dict[str, dict[str, int]]:
        response = Response()
        c10d._get_handler(_HANDLER)(Request(), response)
        return json.loads(response.content) or {}

    admitted: dict[str, bool] = {}

    @guarded
    def read() -> list[tuple[str, int, float, int]]:
        used = {name: v for name, v in values().items() if v["total_calls"] or v["active_count"]}
        for name in sorted(used.keys() - admitted.keys(), key=lambda n: -used[n]["total_time_us"]):
            room = MOST_NAMES if "compile" in name else MOST_NAMES * 3 // 4
            admitted[name] = sum(admitted.values()) < room
            if not admitted[name]:
                count_dropped("wait_counter_names")
        return [
            (name, v["total_calls"], v["total_time_us"] / 1e6, v["active_count"])
            for name, v in used.items()
            if admitted[name]
        ]

    probe.on_undo(probe.process.add_wait_counters(read))
    probe.patches.applied.append(_HANDLER)
