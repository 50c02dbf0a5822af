"""Checks that a job trains correctly. The loop's and the wrappers' hooks report here.

They keep no tensor, run no operator and wait for nothing. `values.py` says how they read.
"""

from __future__ import annotations

from typing import Any

from opentelemetry.instrumentation.pytorch.checks.inputs import Inputs
from opentelemetry.instrumentation.pytorch.checks.losses import Losses
from opentelemetry.instrumentation.pytorch.checks.replicas import Replicas
from opentelemetry.instrumentation.pytorch.checks.values import Values

from torch_otel.probe import Probe, guarded


class Checks:
    """Only the training thread's reports count. A fault in one check spares the hook that called it."""

    current: Checks | None = None
    """Set while the loop is instrumented, unless `CHECKS` is off."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self.values = probe, Values(probe)
        self._losses, self.inputs = Losses(probe, self.values), Inputs(probe, self.values)
        self.replicas = Replicas(probe)

    @guarded
    def before_forward(self, arguments: object) -> None:
        if (step := self._probe.loop.step_number) is not None:
            self.inputs.given_to_model(step, arguments)

    @guarded
    def fetched(self, batch: object) -> None:
        if not self.inputs.has_wrapper and (step := self._probe.loop.step_number) is not None:
            self.inputs.add(step, batch)

    @guarded
    def before_backward(self, loss: Any) -> None:
        if (step := self._probe.loop.step_number) is not None:
            self._losses.add(step, loss)
            self.inputs.before_backward(step, loss)
            self.replicas.before_backward(step)


def install(probe: Probe) -> None:
    def begin() -> None:
        is_wanted = probe.patches.active and probe.settings.checks != "off"
        Checks.current = Checks(probe) if is_wanted else None

    @guarded
    def finish() -> None:
        if Checks.current:
            Checks.current.values.poll()

    begin()
    probe.process.after_fork(begin)
    probe.process.before_exit(finish)
    probe.on_undo(begin)
