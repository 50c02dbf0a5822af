"""Each exporter of ours sends from a thread of its own, so a hung disk or collector holds up no other."""

from __future__ import annotations

import abc
import contextlib
import os
import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any

from opentelemetry.instrumentation.utils import suppress_instrumentation

from torch_otel.capture.guard import guarded

EXIT_WAIT_S = 3.0
MOMENT_S = 0.5
"""How long anyone waits for one export. A destination that takes longer is left to catch up."""

_senders: list[Sender] = []
_exit_deadline: float | None = None


class Sender(abc.ABC):
    """A bounded queue, and the thread that empties it. Any thread may call it."""

    thread_name: str
    _started: bool
    _given_up_on: bool

    def __init__(self) -> None:
        self._reset()
        _senders.append(self)

    @abc.abstractmethod
    def send(self, batch: list[Any]) -> bool:
        """On the sender's thread. It may block for ever."""

    @abc.abstractmethod
    def trim(self) -> None:
        """Drop and count what `queue` has no room for."""

    def batch_size(self) -> int:
        return len(self.queue)

    def forked(self) -> None:
        """In a child, before it sends anything."""
        self._reset()

    def start(self) -> bool:
        if self._pid != os.getpid():
            self.forked()
        with self._changed, contextlib.suppress(RuntimeError):  # Python 3.12 starts none at exit
            if not self._started:
                threading.Thread(target=self._run, name=self.thread_name, daemon=True).start()
                self._started = True
        return self._started

    def put(self, items: Sequence[Any]) -> None:
        """With a healthy destination, they have arrived when this returns."""
        if not self.start():
            self._send(list(items))
            return
        with self._changed:
            self.queue.extend(items)
            self._changed.notify_all()
            patience = (self._busy_since or monotonic()) + MOMENT_S - monotonic()
            self._changed.wait_for(self._is_idle, 0 if self.failing else patience)
            self.trim()

    def drain(self, seconds: float) -> bool:
        if self._pid != os.getpid():
            return True
        with self._changed:
            if _exit_deadline is None:
                return self._changed.wait_for(self._is_idle, seconds) and not self.failing
            # `uninstrument()` may have waited in vain just before the exit does.
            patience = 0 if self._given_up_on else time_left(seconds)
            self._given_up_on = not self._changed.wait_for(self._is_idle, patience)
            return not (self._given_up_on or self.failing)

    def shut_down(self) -> None:
        begin_exit()
        self.drain(EXIT_WAIT_S)
        if self in _senders:
            _senders.remove(self)

    def _reset(self) -> None:
        self.queue: deque[Any] = deque()
        self.failing = False
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._started = self._given_up_on = False
        self._busy_since: float | None = None

    def _is_idle(self) -> bool:
        return not self.queue and self._busy_since is None

    @suppress_instrumentation()
    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy_since = None
                self._given_up_on &= self.failing or bool(self.queue)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.queue)
                count = min(self.batch_size(), len(self.queue))
                batch, self._busy_since = [self.queue.popleft() for _ in range(count)], monotonic()
            self.failing = not self._send(batch)
            batch.clear()  # a failure's traceback holds the list until a full garbage collection

    @guarded
    def _send(self, batch: list[Any]) -> bool:
        return self.send(batch)


def start() -> None:
    """Python 3.12 can't start a thread at exit, which may be when the first export comes."""
    for sender in list(_senders):
        sender.start()


def drain(seconds: float) -> bool:
    deadline = monotonic() + seconds
    drained = [sender.drain(deadline - monotonic()) for sender in list(_senders)]
    return all(drained)


def begin_exit() -> None:
    """From now on all waiting, ours and the providers', shares one deadline."""
    global _exit_deadline
    _exit_deadline = _exit_deadline or monotonic() + EXIT_WAIT_S


def cancel_exit() -> None:
    global _exit_deadline
    _exit_deadline = None


def time_left(seconds: float) -> float:
    """How much of that may be spent waiting."""
    return seconds if _exit_deadline is None else min(seconds, _exit_deadline - monotonic())
