"""Lets a rank see how busy its loader's workers are, and where, with no signal and nothing to clean up.

Each worker writes to a file with no name, which the rank opens through /proc. So it needs Linux. The
file has the seconds spent making batches, and then what a thread finds by sampling the stack.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import struct
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch_otel.capture.guard import guarded
from torch_otel.capture.system import doing, places
from torch_otel.model import names
from torch_otel.model.records import Place

_NAME = "torch-otel-worker"
_SECONDS = struct.Struct("d")
_LOOKS_IN_A_TIMEOUT = 3
_MOST_DETAILS = 64


class Work(NamedTuple):
    """One worker's so far."""

    seconds: float
    details: dict[doing.Detail, float]
    """Seconds as sampled."""


class Publisher:
    """In a worker, on the thread that loads. Raises `OSError` where it has nowhere to write."""

    def __init__(self, stall_timeout: float, sample_rate: float) -> None:
        self._descriptor, path = tempfile.mkstemp(prefix=_NAME)  # conda's has no `memfd_create`
        os.unlink(path)
        self._busy = 0.0
        if rate := sample_rate or (stall_timeout and _LOOKS_IN_A_TIMEOUT / stall_timeout):
            given = threading.get_ident(), 1 / rate, bool(sample_rate)
            threading.Thread(target=self._keep_writing, args=given, name=_NAME, daemon=True).start()

    def made_a_batch(self, seconds: float) -> None:
        self._busy += seconds
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, _SECONDS.pack(self._busy), 0)

    @guarded
    def _keep_writing(self, ident: int, every_s: float, is_sampling: bool) -> None:
        details, draw = dict[doing.Detail, float](), random.Random()  # the global one is the job's
        with contextlib.suppress(OSError):
            while True:
                time.sleep(seconds := every_s * draw.uniform(0.5, 1.5))
                frames = places.all_frames()
                for detail in map(doing.detail_of, frames.values() if is_sampling else ()):
                    has_room = detail in details or len(details) < _MOST_DETAILS
                    if detail and detail.name in names.LOADING and has_room:
                        details[detail] = details.get(detail, 0.0) + seconds
                stack = _making_a_batch(places.stack_of(frames.get(ident)))
                del frames
                text = json.dumps([stack, list(details.items())]).encode()
                os.pwrite(self._descriptor, text, _SECONDS.size)
                os.ftruncate(self._descriptor, _SECONDS.size + len(text))


def first_busy(pids: Iterable[int]) -> list[Place]:
    """In the rank: the stack of a worker that was making a batch, if any was."""
    for pid in pids:
        with contextlib.suppress(OSError):
            if stack := _sampled(_read(pid))[0]:
                return [Place(*frame) for frame in stack]
    return []


def work_of(pids: Iterable[int]) -> dict[int, Work]:
    """In the rank: by worker, for those that are alive and have begun."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError, struct.error):
            written = _read(pid)
            details = {doing.Detail(name, Place(*at)): s for (name, at), s in _sampled(written)[1]}
            found[pid] = Work(_SECONDS.unpack_from(written)[0], details)
    return found


def _sampled(written: bytes) -> Any:
    with contextlib.suppress(ValueError):  # it may be half written
        return json.loads(written[_SECONDS.size :])
    return [], []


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


def _making_a_batch(stack: list[Place]) -> list[Place]:
    """The frames below the worker's own loop. Empty while it only waits to be asked for a batch."""
    loops = (i for i, each in enumerate(stack) if each.function == "_worker_loop")
    below = stack[max(loops, default=len(stack)) + 1 :]
    return below if below and not below[0].file.endswith("queues.py") else []
