"""What the core needs to know of a torch process, whichever instrumentors are on."""

from __future__ import annotations

import contextlib
import functools
import re
from pathlib import Path

import torch
from opentelemetry.instrumentation.pytorch import accelerator, graphs, launchers
from opentelemetry.instrumentation.pytorch.dynamo import skip_frame

from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.probe import (
    Framework,
    Probe,
)


def attach(probe: Probe) -> None:
    framework = Framework(
        _versions(),
        accelerator.find,
        is_loader_worker=lambda: torch.utils.data.get_worker_info() is not None,
        runs_autograd=lambda: torch._C._current_graph_task_id() >= 0,  # torch 2.8 to 2.16
        is_compiling=torch.compiler.is_dynamo_compiling,
        skip_frame=skip_frame,
        without_overrides=torch._C.DisableTorchFunction,
        is_device_error=accelerator.is_device_error,
    )
    if patches := probe.process.attach(framework):
        lasting = probe.with_patches(patches)
        launchers.install(lasting)
        graphs.install(lasting)


@functools.cache
def _versions() -> Attributes:
    versions = {
        names.TORCH_VERSION: str(torch.__version__),
        names.ACCELERATOR_VERSION: torch.version.hip or torch.version.cuda,
    }
    with contextlib.suppress(OSError):  # a file, because asking the driver would load it
        found = re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text())
        versions[names.DRIVER_VERSION] = found and found[0]
    return {name: version for name, version in versions.items() if version}
