"""Gives each of the job's threads its own step machine."""

from __future__ import annotations

import threading
from collections.abc import Callable

from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.batches import Prefetched
from torch_otel.capture.steps.machine import StepMachine
from torch_otel.capture.steps.numbering import Numbering
from torch_otel.model.records import Thread


class _Local(threading.local):
    steps: StepMachine | None = None


class Threads:
    """Any thread may ask for its machine. Nobody holds a machine after its thread has ended."""

    def __init__(self, recorder: Recorder) -> None:
        self.numbering = Numbering(recorder)
        self.in_backward: list[StepMachine] = []
        """The machines of the threads that are blocked in `backward()` or `autograd.grad()`."""
        self.runs_autograd: Callable[[], bool] = lambda: False
        """Whether the calling thread is executing a backward pass."""
        self._recorder, self._prefetched = recorder, Prefetched()
        self.local = _Local()
        """The busiest hooks spare themselves a call with `local.steps or find()`."""

    def here(self) -> StepMachine:
        return self.local.steps or self.find()

    def known(self) -> StepMachine | None:
        """Without making one for a thread that has never done anything that we observe."""
        return self.local.steps

    def find(self) -> StepMachine:
        # On a device, autograd runs the pass on a thread of its own, for the thread that asked.
        stands_in = self.runs_autograd()
        if stands_in and (waiting := self.in_backward.copy()):
            return next((steps for steps in waiting if steps.drives), waiting[0])
        steps = StepMachine(_this_thread(), self._recorder, self.numbering, self._prefetched)
        if not stands_in:  # or it would never stand in again
            self.local.steps = steps
        return steps


def _this_thread() -> Thread:
    """Not `current_thread()`, which would leave an entry for ever for a thread that C++ made."""
    ident = threading.get_ident()
    name = next((each.name for each in threading.enumerate() if each.ident == ident), "native")
    return Thread(ident, name, ident == threading.main_thread().ident, threading.get_native_id())
