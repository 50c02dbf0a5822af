"""What a device backend has completed, from torch's flight recorder. Private: torch 2.8 to 2.16.

Our own marks say where the compute stream stands. This adds the calls that nothing waits for, and
is all there is with device timing off. Neither read queries a device event.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch

from torch_otel.probe import (
    guarded,
)


def backlog_reader(group_name: str, backend: Any) -> Callable[[], int | None]:
    """Counts the group's operations that are enqueued and not complete. It doesn't hold the group."""
    c10d, uid = torch._C._distributed_c10d, getattr(backend, "uid", None)
    backend_name = str(backend.name()) if backend else ""

    @guarded
    def backlog() -> int | None:
        if uid is None:  # recorded by torch's hook, whose entries own no events
            if not hasattr(c10d, "FlightRecorderHook"):
                return None
            try:
                text = c10d._dump_fr_trace_json(True, True, backend_name)
            except TypeError:  # torch 2.14 has one recorder for all backends
                text = c10d._dump_fr_trace_json(True, True)
            return from_entries(json.loads(text), group_name)
        dump = getattr(c10d, f"_dump_{backend_name}_trace_json", None)
        # Without entries: listing those would query their events.
        return from_status(json.loads(dump(False, False)), uid) if dump else None

    return backlog


def from_status(dump: dict[str, Any], uid: int) -> int | None:
    status = dump.get("pg_status", {}).get(str(uid))
    if status is None:
        return None
    enqueued, completed = (
        max(int(status[f"last_{s}_collective"]), 0) for s in ("enqueued", "completed")
    )
    return max(enqueued - completed, 0)


def from_entries(dump: dict[str, Any], group_name: str) -> int | None:
    if not dump.get("pg_status"):
        return None  # the recorder is off
    entries = dump.get("entries", ())
    return sum(e["process_group"][0] == group_name and not e["retired"] for e in entries)
