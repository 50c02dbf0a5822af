"""`--on-finding`: runs the user's command when a finding opens. Whatever it does, we go on."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time

from torch_otel.live.tracker import Change
from torch_otel.report import words
from torch_otel.report.errors import InputError

TIMEOUT_S = 60.0
_MOST_AT_ONCE = 64


class Hook:
    """One thread may call it."""

    def __init__(self, command: str) -> None:
        """It is split into words as a shell would, and no shell runs it."""
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"--on-finding {command!r}: {error}") from None
        if not self._words or shutil.which(self._words[0]) is None:
            raise InputError(f"--on-finding {command!r}: no such command")
        self._running: list[threading.Thread] = []

    def tell(self, change: Change) -> None:
        self._running = [thread for thread in self._running if thread.is_alive()]
        if change.state != "open":
            return
        if len(self._running) >= _MOST_AT_ONCE:
            _complain(f"was not run for {change.finding['id']}: {_MOST_AT_ONCE} are still running")
            return
        told = {
            **change.finding,
            "run_id": change.run_id,
            "attempt_id": change.attempt_id,
            "job": change.job,
        }
        self._running.append(
            threading.Thread(target=self._run, args=(json.dumps(told),), daemon=True)
        )
        self._running[-1].start()

    def wait(self, seconds: float) -> None:
        """One that takes longer is left to finish by itself."""
        deadline = time.monotonic() + seconds
        for thread in self._running:
            thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, text: str) -> None:
        # Files and not pipes: it needn't read its input, and holds no pipe of ours open.
        try:
            with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
                os.pwrite(given.fileno(), text.encode() + b"\n", 0)
                process = subprocess.Popen(
                    self._words,
                    stdin=given,
                    stdout=subprocess.DEVNULL,
                    stderr=said,
                    start_new_session=True,
                )
                try:
                    if status := process.wait(TIMEOUT_S):
                        start = os.pread(said.fileno(), 200, 0).decode(errors="replace")
                        _complain(f"exited with {status}: {words.first_line(start)}")
                except subprocess.TimeoutExpired:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                    _complain(f"was killed after {TIMEOUT_S:g} s")
        except OSError as error:
            _complain(f"can't be started: {error.strerror}")


def _complain(problem: str) -> None:
    print(f"torch-otel: the --on-finding command {words.printable(problem)}", file=sys.stderr)
