"""Lets a stalled rank see where its loader's workers are, with no signal and nothing to clean up.

A thread in each worker now and then writes the worker's stack to a file with no name, which the rank
opens through /proc. So it needs Linux.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from torch_otel.capture.guard import guarded
from torch_otel.capture.system import places
from torch_otel.model.records import Place

_NAME = "torch-otel-worker-stack"
_LOOKS_IN_A_TIMEOUT = 3


def publish(stall_timeout: float) -> None:
    """In a worker, on the thread that loads."""
    if stall_timeout and sys.platform == "linux":
        given = threading.get_ident(), stall_timeout / _LOOKS_IN_A_TIMEOUT
        threading.Thread(
            target=_keep_writing, args=given, name="torch-otel-worker", daemon=True
        ).start()


def first_busy(pids: Iterable[int]) -> list[Place]:
    """In the rank: the stack of a worker that was making a batch, if any was."""
    for pid in pids:
        with contextlib.suppress(OSError, ValueError):  # it may be half written
            for path in Path(f"/proc/{pid}/fd").iterdir():
                if _NAME in os.readlink(path) and (stack := json.loads(path.read_bytes())):
                    return [Place(*frame) for frame in stack]
    return []


@guarded
def _keep_writing(ident: int, every_s: float) -> None:
    time.sleep(every_s)  # most workers are gone by then
    with contextlib.suppress(OSError):
        descriptor, path = tempfile.mkstemp(prefix=_NAME)  # conda's Python has no `memfd_create`
        os.unlink(path)
        while True:
            text = json.dumps(_making_a_batch(ident)).encode()
            os.pwrite(descriptor, text, 0)
            os.ftruncate(descriptor, len(text))
            time.sleep(max(every_s, 0.1))


def _making_a_batch(ident: int) -> list[Place]:
    """The frames below the worker's own loop. Empty while it only waits to be asked for a batch."""
    stack = places.stack_of(places.all_frames().get(ident))
    loops = (i for i, each in enumerate(stack) if each.function == "_worker_loop")
    below = stack[max(loops, default=len(stack)) + 1 :]
    return below if below and not below[0].file.endswith("queues.py") else []
