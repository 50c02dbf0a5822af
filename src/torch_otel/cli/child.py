"""Runs the job so that it can't tell that it has a parent in between."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_otel.cli import stopping
from torch_otel.model import settings
from torch_otel.report.errors import InputError

_PASSED_ON = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]
STOPPED = 124
"""The status that `timeout` has for the same."""
_POLL_S = 0.05
_SAME_SIGNAL_S = 0.4
"""A signal to all of a job's processes reaches each of them within this time."""
_PR_SET_PDEATHSIG = 1
_WITNESS = """
import os, signal, sys
for number in map(int, sys.argv[1:]):
    signal.signal(number, lambda number, _: os.write(1, bytes([number])))
os.close(2)
os.read(0, 1)
"""


def run(
    command: list[str], environment: dict[str, str], scratch: Path, meanwhile: Callable[[], bool]
) -> int:
    """Returns its exit status as a shell would give it. If `meanwhile` says so, it stops the job."""
    receipts = scratch / "signals"
    receipts.touch()
    environment = {**environment, settings.RUNNER_SIGNALS: f"{os.getpid()} {receipts}"}
    with _witness(receipts), receipts.open("rb", buffering=0) as received:
        try:
            job = _start(command, environment)
        except OSError as error:
            raise InputError(f"{command[0]}: can't be started: {error.strerror}") from None
        relay = _Relay(job.send_signal, received.read)
        before = {n: signal.signal(n, lambda number, _: relay.add(number)) for n in _PASSED_ON}
        try:
            while job.poll() is None:
                time.sleep(_POLL_S)
                relay.pass_on()
                with contextlib.suppress(Exception):  # or the job would die with us
                    if meanwhile():
                        stopping.stop(job)
                        return STOPPED
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


def _start(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    def start(words: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            words, env=environment, close_fds=False, preexec_fn=_dying_with_us()
        )

    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # As a shell runs a script that has no `#!` line.
        return start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])


class _Relay:
    """Passes on a signal that was sent to us alone, and not one that the job got as well."""

    def __init__(self, send: Callable[[int], None], read_receipts: Callable[[], bytes]) -> None:
        self._send, self._read_receipts = send, read_receipts
        self._waiting: list[tuple[int, float]] = []
        self._seen_at: dict[int, float] = {}
        self._sent_at: dict[int, float] = {}

    def add(self, number: int) -> None:
        self._waiting.append((number, time.monotonic()))

    def pass_on(self) -> None:
        now, never = time.monotonic(), float("-inf")
        for number in self._read_receipts():
            if now - self._sent_at.get(number, never) > _SAME_SIGNAL_S / 2:  # else it was ours
                self._seen_at[number] = now
        while self._waiting and now - self._waiting[0][1] > _SAME_SIGNAL_S:
            number, came_at = self._waiting.pop(0)
            if self._seen_at.get(number, never) < came_at - _SAME_SIGNAL_S:
                self._sent_at[number] = now
                self._send(number)


@contextlib.contextmanager
def _witness(receipts: Path) -> Iterator[None]:
    """A process that nobody knows of. If it gets a signal, so did all, and a job that isn't Python too.

    Its command line is unlike ours, or `pkill -f` would take it for us.
    """
    command = [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(n)) for n in _PASSED_ON)]
    pipe = subprocess.PIPE
    with (
        receipts.open("ab") as file,
        subprocess.Popen(command, stdin=pipe, stdout=file, stderr=pipe) as witness,
    ):
        assert witness.stderr is not None
        witness.stderr.read()  # until it has its handlers, or the first signal would kill it
        yield


def _dying_with_us() -> Callable[[], object] | None:
    """SIGKILL can't be passed on, so the kernel is asked to."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
