"""The CPU that our hooks use on the job's threads. Reading a thread's CPU is dear, so few steps are timed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

_AT_FIRST_EVERY, _FIRST_STEPS, _THEN_EVERY = 13, 200, 53
"""The two are prime, so that they don't keep meeting the job's logging or our traced steps."""


def is_timed(step: int) -> bool:
    """Not the first ones, whose hooks do work that never recurs."""
    return step % (_AT_FIRST_EVERY if step < _FIRST_STEPS else _THEN_EVERY) == 3


class HookTime:
    """The guard passes every hook to `run` while a step is timed. Any thread may be in one."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """In the steps that were timed."""
        self.steps = self.timed_steps = 0
        self.own_threads: frozenset[int | None] = frozenset()
        """Theirs is counted whole."""
        self._inside: set[int] = set()

    def run(self, hook: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = threading.get_ident()
        if thread in self._inside or thread in self.own_threads:
            return hook(*args, **kwargs)
        self._inside.add(thread)
        began = time.thread_time()
        try:
            return hook(*args, **kwargs)
        finally:
            spent = time.thread_time() - began
            self.seconds += spent
            self._inside.discard(thread)
