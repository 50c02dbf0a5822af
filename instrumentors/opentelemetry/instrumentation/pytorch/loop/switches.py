"""Debugging switches that slow a job down: from when to when each was on, and which line set it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.loop import profiling

from torch_otel.model.records import Place
from torch_otel.probe import Call, Hook, Probe

_OF_A_GPU = ("CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_CUDA_SANITIZER")
_OF_NCCL = ("TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_NAN_CHECK")
_SWITCHED_ANY_TIME: dict[str, Callable[[], bool]] = {
    "detect_anomaly": torch.is_anomaly_enabled,
    "profiler": profiling.is_the_jobs_on,
}


def install(probe: Probe) -> None:
    spells: dict[str, dict[str, Any]] = {}
    set_at: dict[str, Place | None] = {}
    were_on: list[str] = []
    entered: set[str] = set()
    """In this step, as by a `with` block that has ended before the step does."""

    def look(next_step: int) -> None:
        if not (
            entered
            or were_on
            or next_step <= 1
            or torch.is_anomaly_enabled()
            or torch.autograd._profiler_enabled()
        ):
            return
        on = [name for name, is_on in _SWITCHED_ANY_TIME.items() if name in entered or is_on()]
        entered.clear()
        if on == were_on and next_step > 1:
            return
        for name in {*were_on} - {*on}:
            spells[name]["last"] = next_step - 2
        for name in [*{*on} - {*were_on}, *(_set_at_start(probe) if next_step == 1 else ())]:
            before = spells.get(name, {"first": 0, "last": -1, "earlier": 0})
            earlier = before["earlier"] + before.get("last", 0) - before["first"] + 1
            spells[name] = {"name": name, "first": next_step - 1, "earlier": earlier}
            spells[name]["place"] = set_at.get(name)
        were_on[:] = on
        if spells:
            probe.process.observe("switches", spells.values())

    def noting(name: str) -> Hook:
        def note(call: Call) -> Iterator[None]:
            yield
            # The compiler turns anomaly detection on while it traces. Private: torch 2.8 to 2.16.
            if _SWITCHED_ANY_TIME[name]() and torch._guards.CompileContext.try_get() is None:
                entered.add(name)
                set_at[name] = probe.users_place()

        return note

    probe.on_undo(probe.process.after_each_step(look))
    probe.observe(torch.autograd.set_detect_anomaly, "__init__", noting("detect_anomaly"))
    probe.observe(torch.autograd.detect_anomaly, "__enter__", noting("detect_anomaly"))
    probe.observe(torch.autograd.profiler.profile, "_start_trace", noting("profiler"))


def _set_at_start(probe: Probe) -> list[str]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    variables = (
        [*_OF_A_GPU, *_OF_NCCL * distributed] if probe.process.device_index is not None else []
    )
    found = [f"{name}=1" for name in variables if os.environ.get(name, "").strip() == "1"]
    is_detailed = distributed and torch.distributed.get_debug_level().name == "DETAIL"
    return found + ["TORCH_DISTRIBUTED_DEBUG=DETAIL"] * is_detailed
