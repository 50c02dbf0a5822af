"""TorchTNT: its loops give the bounds of steps and epochs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opentelemetry.instrumentation.pytorch.loop.data import Watcher
from torchtnt.framework import unit
from torchtnt.framework._callback_handler import CallbackHandler

from torch_otel.probe import (
    Call,
    Probe,
    stored,
)

if TYPE_CHECKING:
    from torch_otel.probe import DeclaredStep


class _Local(threading.local):
    step: DeclaredStep | None = None


def install(probe: Probe) -> None:
    for base, word, mode in (
        (unit.TrainUnit, "train", "train"),
        (unit.EvalUnit, "eval", "evaluate"),
        (unit.PredictUnit, "predict", "predict"),
    ):
        loop = _Loop(probe, word, mode)
        probe.observe_subclasses(base, f"get_next_{word}_batch", loop.next_batch)
        # The handler rather than a callback of ours, which a checkpoint or a log might list.
        probe.observe(CallbackHandler, f"on_{word}_epoch_start", loop.epoch_start)
        probe.observe(CallbackHandler, f"on_{word}_step_end", loop.step_end)
        probe.observe(CallbackHandler, f"on_{word}_epoch_end", loop.epoch_end)
        probe.observe(CallbackHandler, "on_exception", loop.exception)


class _Loop:
    def __init__(self, probe: Probe, word: str, mode: str) -> None:
        self._probe, self._word, self._mode = probe, word, mode
        self._watcher = Watcher(probe)
        self._local = _Local()

    def epoch_start(self, call: Call) -> None:
        if self._has_steps(call.argument(1, "state")):
            self._begin_epoch(call.argument(2, "unit"))

    def next_batch(self, call: Call) -> Iterator[None]:
        loop = self._probe.loop
        if not self._has_steps(call.argument(1, "state")):
            return
        if not loop.in_epoch:  # resumed in the middle of one
            self._begin_epoch(call.args[0])
        if self._mode == "train":
            loop.set_global_step(self._progress(call.args[0]).num_steps_completed)
        self._local.step = loop.declare_step(mode=self._mode)
        call.replace(
            2, "data_iter", self._watcher.watch(call.args[0], call.argument(2, "data_iter"))
        )
        yield
        if stored.is_a(call.error, StopIteration) and (step := self._take_step()):
            step.cancel()

    def step_end(self, call: Call) -> Iterator[None]:
        yield  # TNT counts its callbacks as part of the iteration
        if step := self._take_step():
            step.end(call.error)

    def epoch_end(self, call: Call) -> None:
        if step := self._take_step():  # one that takes the iterator meets the data's end itself
            step.cancel()
        if self._has_steps(call.argument(1, "state")):
            self._probe.loop.end_epoch()
        self._probe.loop.evaluation_ended()

    def exception(self, call: Call) -> None:
        if step := self._take_step():
            step.end(call.argument(3, "exc"))
        self._probe.loop.end_epoch()

    def _take_step(self) -> DeclaredStep | None:
        step, self._local.step = self._local.step, None
        return step

    def _has_steps(self, state: Any) -> bool:
        """In `fit`, evaluation is work between steps."""
        return self._mode == "train" or state.entry_point.name != "FIT"

    def _begin_epoch(self, looping: Any) -> None:
        number = self._progress(looping).num_epochs_completed
        self._probe.loop.begin_epoch(self._mode, number)

    def _progress(self, looping: Any) -> Any:
        return stored.field(looping, "_progress")[f"{self._word}_progress"]  # TorchTNT 0.2
