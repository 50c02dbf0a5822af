"""Collectives and process groups, tapped below the Python API."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from torch_otel.capture.guard import warn_once

if TYPE_CHECKING:
    from torch_otel.capture.patches import Patches
    from torch_otel.lifecycle.runtime import Runtime


def install(patches: Patches, runtime: Runtime) -> None:
    if not torch.distributed.is_available():
        return
    from opentelemetry.instrumentation.pytorch.c10d import calls, dispatcher, groups, hooks, waits
    from opentelemetry.instrumentation.pytorch.c10d.completions import Completions

    known = groups.Groups(runtime)
    tracker = calls.Tracker(runtime, waits.install(patches, runtime), Completions(patches, runtime))
    wanted = runtime.session.settings.tap
    if wanted == "hooks" and not hooks.available():
        warn_once("this torch has no ProcessGroup hooks (2.14+), so the dispatcher tap is used")
    if wanted != "dispatcher" and hooks.available():
        hooks.install(patches, runtime, known, tracker)
        dispatcher.install(patches, known, tracker, only=hooks.UNHOOKED_OPERATORS)
    else:
        dispatcher.install(patches, known, tracker)
    groups.install(patches, runtime, known)
