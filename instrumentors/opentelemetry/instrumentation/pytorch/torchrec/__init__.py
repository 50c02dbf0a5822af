"""TorchRec: the planner, its estimators, model-parallel set-up and the pipelines. 1.8 and 1.9."""

from __future__ import annotations

from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.torchrec import estimators, pipelines, planner

from torch_otel.probe import Probe


def install(probe: Probe) -> None:
    for part in (planner, estimators, pipelines):
        part.install(probe)
    probe.patches.replace(origins.Seen, "torchrec", True)
