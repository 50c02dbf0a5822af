"""Collectives and process groups, tapped below the Python API."""

from __future__ import annotations

import torch

from torch_otel.probe import Probe, guarded, warn_once


def install(probe: Probe) -> None:
    if not torch.distributed.is_available():
        return
    from opentelemetry.instrumentation.pytorch.c10d import (
        bypasses,
        calls,
        dispatcher,
        groups,
        hooks,
        meshes,
        reducers,
        streams,
        waits,
    )

    known = groups.Groups(probe)
    tracker = calls.Tracker(probe, waits.Waits(probe))
    waits.install(probe, tracker.waits, guarded(tracker.launched), guarded(tracker.failed))
    wanted = probe.settings.tap
    if wanted == "hooks" and not hooks.available():
        warn_once("this torch has no ProcessGroup hooks (2.14+), so the dispatcher tap is used")
    if wanted != "dispatcher" and hooks.available():
        hooks.install(probe, known, tracker)
        dispatcher.install(probe, known, tracker, only=hooks.UNHOOKED_OPERATORS)
    else:
        dispatcher.install(probe, known, tracker)
    streams.install(probe)
    groups.install(probe, known)
    meshes.install(probe)
    reducers.install(probe)
    bypasses.install(probe)
