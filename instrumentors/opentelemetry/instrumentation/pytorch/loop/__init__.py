"""The training loop: data, forward, backward, optimizer, checkpoints, compilation and trainers."""

from __future__ import annotations

from opentelemetry.instrumentation.pytorch import checks
from opentelemetry.instrumentation.pytorch.loop import (
    checkpoints,
    compiling,
    data,
    deepspeed,
    embeddings,
    fsdp,
    fsdp1,
    handovers,
    optimizers,
    phases,
    pipelines,
    profiling,
    reads,
    switches,
    trainers,
)

from torch_otel.probe import Probe


def install(probe: Probe) -> None:
    for part in (
        data,
        handovers,
        phases,
        embeddings,
        optimizers,
        fsdp,
        fsdp1,
        pipelines,
        deepspeed,
        checkpoints,
        compiling,
        trainers,
        checks,
        switches,
        reads,
        profiling,
    ):
        part.install(probe)
