"""`torch.distributed.pipelining`: a phase for each microbatch and stage. Private: torch 2.8 to 2.16."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from opentelemetry.instrumentation.pytorch import modules, roles

from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.model.sites import Began
from torch_otel.probe import Call, Probe, stored


@dataclass
class _Run:
    """One call of a schedule's `step`."""

    has_loss: bool
    phase: Began | None = None
    """The last stage's forward pass stays open until its loss is computed."""


class _Local(threading.local):
    run: _Run | None = None


def install(probe: Probe) -> None:
    local = _Local()
    described: WeakKeyDictionary[Any, Attributes] = WeakKeyDictionary()

    def step(call: Call) -> Iterator[None]:
        schedule, loop = call.args[0], probe.loop
        stages, trains = _stages(schedule), bool(schedule._has_backward)  # `eval` clears that
        if schedule not in described:
            described[schedule] = _describe(schedule, stages)
            _declare_roles(stages)
        if trains and (index := _device_index(stages[0])) is not None:
            loop.trains_on_device(index)
        run = _Run(has_loss=schedule._loss_fn is not None)
        loop.begin_schedule(described[schedule], trains=trains)
        local.run = run
        try:
            yield
        finally:
            local.run = None
            leave(run, call.error)
            loop.end_schedule(call.error)

    def microbatch(call: Call, name: str, number: int, gradients: str = "") -> Iterator[None]:
        stage, run = call.args[0], local.run
        if run is None or (name == "backward" and not stage.has_backward):
            return
        attributes: Attributes = {names.STAGE: int(stage.stage_index), names.MICROBATCH: number}
        if gradients:
            attributes[names.GRADIENTS] = gradients
        leave(run)
        run.phase = probe.loop.enter(name, attributes)
        try:
            yield
        finally:
            if call.error is not None or not (name == "forward" and stage.is_last and run.has_loss):
                leave(run, call.error)

    def leave(run: _Run, error: BaseException | None = None) -> None:
        phase, run.phase = run.phase, None
        if phase is not None:
            probe.loop.leave(phase, error)

    def forward(call: Call) -> Iterator[None]:
        return microbatch(call, "forward", call.argument(1, "fwd_chunk_id"))

    def backward(call: Call) -> Iterator[None]:
        gradients = "" if call.argument(3, "full_backward", True) else "inputs"
        return microbatch(call, "backward", call.argument(1, "bwd_chunk_id"), gradients)

    def backward_for_weights(call: Call) -> Iterator[None]:
        return microbatch(call, "backward", call.argument(1, "bwd_chunk_id"), "weights")

    def loss(call: Call) -> Iterator[None]:
        yield
        if local.run is not None:
            leave(local.run, call.error)

    def connect(call: Call) -> Iterator[None]:
        yield
        _declare_roles(_stages(call.args[0]))

    def patch_schedules(module: Any) -> None:
        base = module._PipelineSchedule
        probe.observe_subclasses(base, "step", step)
        probe.observe(base, "_maybe_compute_loss", loss)
        # From 2.15, the first step makes a group for each direction between two ranks.
        if hasattr(base, "_initialize_pipeline_distributed_state"):
            probe.observe(base, "_initialize_pipeline_distributed_state", connect)

    def patch_stages(module: Any) -> None:
        base = module._PipelineStageBase
        probe.observe_subclasses(base, "forward_one_chunk", forward)
        probe.observe_subclasses(base, "backward_one_chunk", backward)
        probe.observe_subclasses(base, "backward_weight_one_chunk", backward_for_weights)

    probe.when_imported("torch.distributed.pipelining.schedules", patch_schedules)
    probe.when_imported("torch.distributed.pipelining.stage", patch_stages)


def _stages(schedule: Any) -> list[Any]:
    return list(getattr(schedule, "_stages", None) or [schedule._stage])


def _describe(schedule: Any, stages: list[Any]) -> Attributes:
    return {
        names.SCHEDULE: type(schedule).__name__,
        names.STAGE_COUNT: int(stages[0].num_stages),
        names.MICROBATCH_COUNT: int(schedule._n_microbatches),
        names.LOCAL_STAGES: sorted(int(stage.stage_index) for stage in stages),
        names.STAGE_PARAMETERS: _parameter_count([stage.submod for stage in stages]),
    }


def _parameter_count(models: list[Any]) -> int:
    """Before any sharding. A DTensor's `numel` is that already, and FSDP1 keeps a list."""
    counts = {}
    for _, module in (each for model in models for each in modules.named_modules(model)):
        if (flat := stored.field(stored.field(module, "_handle"), "flat_param")) is not None:
            counts[id(flat)] = sum(flat._numels)
        for parameter in modules.own_parameters(module):
            if not (stored.field(parameter, "_fsdp_flattened") or modules.is_lazy(parameter)):
                counts[id(parameter)] = parameter.numel()
    return int(sum(counts.values()))


def _device_index(stage: Any) -> int | None:
    device = torch.device(stage.device)
    if device.type in ("cpu", "meta"):
        return None
    if device.index is None:  # a plain "cuda"
        device = next((each.device for each in modules.parameters(stage.submod)), device)
    return None if device.index is None else int(device.index)


def _declare_roles(stages: list[Any]) -> None:
    for stage in stages:
        groups = [
            stage.group or torch.distributed.group.WORLD,
            getattr(stage, "_downstream_group", None),  # 2.14
            getattr(stage, "_upstream_group", None),
            *getattr(stage, "_p2p_edge_groups", {}).values(),  # from 2.15
        ]
        for group in groups:
            roles.declare(group, "pipeline", "pipelining")
