"""The CPU that we have used in this rank: on our threads, the SDK's, and in hooks on the job's."""

from __future__ import annotations

import threading

from torch_otel.capture.hook_time import HookTime
from torch_otel.capture.system import cpu
from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.process import own_threads


class OwnCost:
    """Only a turn calls it. The SDK's reader may read `seconds` from its own thread."""

    def __init__(self, hooks: HookTime) -> None:
        self.seconds = 0.0
        self._hooks = hooks
        self._by_thread = self._used()  # the SDK's may be older than we are
        self._steps = 0

    def read(self) -> None:
        before, self._by_thread, hooks = self._by_thread, self._used(), self._hooks
        self.seconds += sum(s - before.get(each, 0) for each, s in self._by_thread.items())
        if hooks.timed_steps:  # only for the new steps, since a counter must never fall
            new, self._steps = hooks.steps - self._steps, hooks.steps
            self.seconds += new * hooks.seconds / hooks.timed_steps

    def attributes(self) -> Attributes:
        """Nothing until a step has been timed, or where threads' times can't be read."""
        self.read()
        if not (self._by_thread and self._steps):
            return {}
        return {names.RUN_OVERHEAD: round(self.seconds / self._steps, 7)}

    def _used(self) -> dict[threading.Thread, float]:
        own = list(filter(own_threads.is_ours, threading.enumerate()))
        self._hooks.own_threads = frozenset(each.ident for each in own)
        used = {each: cpu.used_seconds(each.native_id) for each in own if each.native_id}
        return {each: seconds for each, seconds in used.items() if seconds is not None}
