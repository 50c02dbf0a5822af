"""What the core needs to know of a torch process, whichever instrumentors are on."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import accelerator, elastic
from opentelemetry.instrumentation.pytorch.observing import Call, observe

from torch_otel import api, names, patches, session
from torch_otel.guard import guarded
from torch_otel.records import Attributes
from torch_otel.runtime import Runtime


def attach(runtime: Runtime) -> None:
    if runtime.has_torch:
        return
    runtime.has_torch = True

    def equip() -> None:
        runtime.recorder.device.device = accelerator.find()
        runtime.recorder.facts.update(_versions())

    def spawn(call: Call) -> Iterator[None]:
        target = call.argument(0, "fn")
        call.replace(0, "fn", functools.partial(_run_child, runtime.session.inherited, target))
        yield

    equip()
    runtime.after_fork.append(equip)
    runtime.never_wakes = lambda: torch.utils.data.get_worker_info() is not None
    observe(runtime.patches, sys.modules["torch.multiprocessing.spawn"], "start_processes", spawn)
    elastic.install(runtime.patches, runtime)


def _run_child(keywords: dict[str, Any] | None, target: Callable[..., Any], *args: Any) -> Any:
    """`mp.spawn` starts without our patches, and swallows the exception that ends a child."""
    if keywords is not None:
        patches.note_script(getattr(target, "__globals__", {}))
        guarded(api.start)(keywords)
    try:
        return target(*args)
    except Exception as error:
        if session.current and session.current.started:
            session.current.started.finish(error)
        raise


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
