"""TorchTNT: its loops give the bounds of steps and epochs."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from opentelemetry.instrumentation.pytorch.loop.data import Watcher
from opentelemetry.instrumentation.pytorch.observing import Call, observe, observe_subclasses
from torchtnt.framework import unit
from torchtnt.framework._callback_handler import CallbackHandler

from torch_otel.capture.patches import Patches
from torch_otel.capture.steps import OpenStep
from torch_otel.lifecycle.runtime import Runtime


def install(patches: Patches, runtime: Runtime) -> None:
    for base, word, mode in (
        (unit.TrainUnit, "train", "train"),
        (unit.EvalUnit, "eval", "evaluate"),
        (unit.PredictUnit, "predict", "predict"),
    ):
        loop = _Loop(runtime, word, mode)
        observe_subclasses(patches, base, f"get_next_{word}_batch", loop.next_batch)
        # The handler rather than a callback of ours, which a checkpoint or a log might list.
        observe(patches, CallbackHandler, f"on_{word}_epoch_start", loop.epoch_start)
        observe(patches, CallbackHandler, f"on_{word}_step_end", loop.step_end)
        observe(patches, CallbackHandler, f"on_{word}_epoch_end", loop.epoch_end)
        observe(patches, CallbackHandler, "on_exception", loop.exception)


class _Loop:
    def __init__(self, runtime: Runtime, word: str, mode: str) -> None:
        self._runtime, self._word, self._mode = runtime, word, mode
        self._watcher = Watcher(runtime)
        self._step: OpenStep | None = None

    def epoch_start(self, call: Call) -> None:
        if self._has_steps(call.argument(1, "state")):
            self._begin_epoch(call.argument(2, "unit"))

    def next_batch(self, call: Call) -> Iterator[None]:
        steps = self._runtime.recorder.steps
        if not self._has_steps(call.argument(1, "state")):
            return
        if steps.epoch is None:  # resumed in the middle of one
            self._begin_epoch(call.args[0])
        if self._mode == "train":
            steps.set_global(self._progress(call.args[0]).num_steps_completed)
        self._step = steps.declare(mode=self._mode)
        call.replace(
            2, "data_iter", self._watcher.watch(call.args[0], call.argument(2, "data_iter"))
        )
        yield
        if isinstance(call.error, StopIteration):
            self._cancel()

    def step_end(self, call: Call) -> Iterator[None]:
        yield  # TNT counts its callbacks as part of the iteration
        if self._step is not None:
            self._runtime.recorder.steps.end_declared(self._step, call.error)
            self._step = None

    def epoch_end(self, call: Call) -> None:
        steps = self._runtime.recorder.steps
        self._cancel()  # a step that takes the iterator meets the end of the data itself
        if self._has_steps(call.argument(1, "state")) and steps.epoch is not None:
            steps.epoch.end, steps.epoch = perf_counter(), None
        steps.evaluation_ended()

    def exception(self, call: Call) -> None:
        steps = self._runtime.recorder.steps
        if self._step is not None:
            steps.end_declared(self._step, call.argument(3, "exc"))
        self._step = steps.epoch = None

    def _cancel(self) -> None:
        if self._step is not None:
            self._runtime.recorder.steps.cancel_declared(self._step)
            self._step = None

    def _has_steps(self, state: Any) -> bool:
        """In `fit`, evaluation is work between steps."""
        return self._mode == "train" or state.entry_point.name != "FIT"

    def _begin_epoch(self, looping: Any) -> None:
        number = self._progress(looping).num_epochs_completed
        self._runtime.recorder.steps.begin_epoch(self._mode, number)

    def _progress(self, looping: Any) -> Any:
        return getattr(looping, f"{self._word}_progress")
