"""`--stop-hung-after`: ends the job that we started, and nothing else."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections import defaultdict
from pathlib import Path

_GRACE_S = 10.0


def stop(job: subprocess.Popen[bytes]) -> None:
    """It is asked first. A launcher's ranks are in sessions of their own, so they go by their ids."""
    family = _descendants(job.pid)
    job.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(_GRACE_S)
    if job.poll() is None:
        family |= _descendants(job.pid)
        job.kill()
    for pid, started_at in family.items():
        with contextlib.suppress(OSError):
            if _parent_and_start(pid)[1] == started_at:  # or another process has its id by now
                os.kill(pid, signal.SIGKILL)
    job.wait()


def _descendants(root: int) -> dict[int, int]:
    """With the time at which each started. Empty where there is no /proc."""
    children = defaultdict(list)
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            parent, started_at = _parent_and_start(pid)
            children[parent].append((pid, started_at))
    family = children.pop(root, [])
    for pid, _ in family:
        family += children.pop(pid, [])
    return dict(family)


def _parent_and_start(pid: int) -> tuple[int, int]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[1]), int(fields[19])
