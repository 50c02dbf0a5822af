"""What Linux says of this process's age and its share of the cores. Elsewhere there is nothing."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from torch_otel.model import names, ranks
from torch_otel.model.records import Attributes

_UNREADABLE = (OSError, ValueError, IndexError, AttributeError)
_START_TIME_FIELD = 19  # counted from the end of the program's name, which may hold spaces


def process_age() -> float:
    with contextlib.suppress(*_UNREADABLE):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        started = int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK")
        return max(float(Path("/proc/uptime").read_bytes().split()[0]) - started, 0.0)
    return 0.0


def queued_seconds(native_id: int | None = None) -> float | None:
    """How long that thread, or the main one, has been ready to run with no core to run on."""
    return _scheduler_seconds(native_id or os.getpid(), 1)


def used_seconds(native_id: int) -> float | None:
    """How long that thread has run. None once it has ended."""
    return _scheduler_seconds(native_id, 0)


def _scheduler_seconds(native_id: int, field: int) -> float | None:
    with contextlib.suppress(*_UNREADABLE):
        descriptor = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)
        try:
            return int(os.read(descriptor, 128).split()[field]) / 1e9
        finally:
            os.close(descriptor)
    return None


def times_blocked() -> int:
    """How often the calling thread has given up its core to wait."""
    with contextlib.suppress(ImportError, *_UNREADABLE):
        import resource

        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


def cores() -> Attributes:
    """Those that it may run on, and how many cores' worth of time its container may use."""
    found: Attributes = {}
    with contextlib.suppress(*_UNREADABLE):
        found[names.RUN_CORES] = ranks.pack(os.sched_getaffinity(0))
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_bytes().split()
        found[names.RUN_CPU_QUOTA] = int(quota) / int(period)  # no number where there is no limit
    return found
