"""Lets a rank see how busy its loader's workers are, and where, with no signal and nothing to clean up.

Each worker writes to a file with no name, which the rank opens through /proc. So it needs Linux. The
file has the seconds spent making batches, and then the stack, which a thread writes now and then.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import struct
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from torch_otel.capture.guard import guarded
from torch_otel.capture.system import places
from torch_otel.model.records import Place

_NAME = "torch-otel-worker"
_SECONDS = struct.Struct("d")
_LOOKS_IN_A_TIMEOUT = 3


class Publisher:
    """In a worker, on the thread that loads. Raises `OSError` where it has nowhere to write."""

    def __init__(self, stall_timeout: float) -> None:
        self._descriptor, path = tempfile.mkstemp(prefix=_NAME)  # conda's has no `memfd_create`
        os.unlink(path)
        self._busy = 0.0
        if stall_timeout:
            given = threading.get_ident(), stall_timeout / _LOOKS_IN_A_TIMEOUT
            threading.Thread(target=self._keep_writing, args=given, name=_NAME, daemon=True).start()

    def made_a_batch(self, seconds: float) -> None:
        self._busy += seconds
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, _SECONDS.pack(self._busy), 0)

    @guarded
    def _keep_writing(self, ident: int, every_s: float) -> None:
        time.sleep(every_s)  # most workers are gone by then
        with contextlib.suppress(OSError):
            while True:
                text = json.dumps(_making_a_batch(ident)).encode()
                os.pwrite(self._descriptor, text, _SECONDS.size)
                os.ftruncate(self._descriptor, _SECONDS.size + len(text))
                time.sleep(max(every_s, 0.1))


def first_busy(pids: Iterable[int]) -> list[Place]:
    """In the rank: the stack of a worker that was making a batch, if any was."""
    for pid in pids:
        with contextlib.suppress(OSError, ValueError):  # it may be half written
            if stack := json.loads(_read(pid)[_SECONDS.size :]):
                return [Place(*frame) for frame in stack]
    return []


def busy_seconds(pids: Iterable[int]) -> dict[int, float]:
    """In the rank: by worker, for those that are alive and have made a batch."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError, struct.error):
            found[pid] = _SECONDS.unpack_from(_read(pid))[0]
    return found


def _read(pid: int) -> bytes:
    path = _file_of(pid)
    if _NAME not in os.readlink(path):  # another process has the dead worker's id
        raise FileNotFoundError(path)
    return path.read_bytes()


@functools.lru_cache(maxsize=256)
def _file_of(pid: int) -> Path:
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if _NAME in os.readlink(path):
                return path
    raise FileNotFoundError(pid)


def _making_a_batch(ident: int) -> list[Place]:
    """The frames below the worker's own loop. Empty while it only waits to be asked for a batch."""
    stack = places.stack_of(places.all_frames().get(ident))
    loops = (i for i, each in enumerate(stack) if each.function == "_worker_loop")
    below = stack[max(loops, default=len(stack)) + 1 :]
    return below if below and not below[0].file.endswith("queues.py") else []
