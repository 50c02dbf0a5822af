"""What the core needs to know of a torch process, whichever instrumentors are on."""

from __future__ import annotations

import contextlib
import functools
import re
from pathlib import Path

import torch
from opentelemetry.instrumentation.pytorch import accelerator, launchers

from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model import names
from torch_otel.model.records import Attributes


def attach(runtime: Runtime) -> None:
    if runtime.has_torch:
        return
    runtime.has_torch = True

    def equip() -> None:
        runtime.recorder.device.device = accelerator.find()
        runtime.recorder.facts.update(_versions())

    equip()
    runtime.after_fork.append(equip)
    runtime.never_wakes = lambda: torch.utils.data.get_worker_info() is not None
    launchers.install(runtime.patches, runtime)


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
