"""The training loop: data, forward, backward, optimizer, checkpoints, and trainers' step numbers."""

from __future__ import annotations

from opentelemetry.instrumentation.pytorch.loop import (
    checkpoints,
    data,
    deepspeed,
    fsdp,
    fsdp1,
    optimizers,
    phases,
    pipelines,
    trainers,
)

from torch_otel.probe import Probe


def install(probe: Probe) -> None:
    for part in (
        data,
        phases,
        optimizers,
        fsdp,
        fsdp1,
        pipelines,
        deepspeed,
        checkpoints,
        trainers,
    ):
        part.install(probe)
