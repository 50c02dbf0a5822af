"""TorchRec: the planner, its estimators, model-parallel set-up and the pipelines. 1.8 and 1.9."""

from __future__ import annotations

from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.torchrec import estimators, pipelines, planner

from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime


def install(patches: Patches, runtime: Runtime) -> None:
    for part in (planner, estimators, pipelines):
        part.install(patches, runtime)
    patches.replace(origins.Marks, "torchrec", True)
