"""Waits only so long for work that a disk or a network can hold up for ever."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, work: Callable[[], T]) -> Future[T]:
    """Runs it on a thread that can be left behind. If the result isn't `done`, it still is running."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run, name="torch-otel-io", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread during exit
        run()
    wait([result], seconds)
    return result
