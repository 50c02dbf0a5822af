"""DeepSpeed's engine: its phases, its groups and its traffic. Private parts: DeepSpeed 0.20."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from opentelemetry.instrumentation.pytorch import origins, roles
from opentelemetry.instrumentation.pytorch.loop import optimizers
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses

from torch_otel.probe import Call, Probe

# The names that DeepSpeed's and Megatron's `mpu` objects use, the most exact first.
_TENSOR = (
    "get_slice_parallel_group",
    "get_tensor_model_parallel_group",
    "get_model_parallel_group",
)
_PIPELINE = ("get_pipe_parallel_group", "get_pipeline_model_parallel_group")


def install(probe: Probe) -> None:
    passes = ForwardPasses(probe)
    seen: WeakSet[Any] = WeakSet()

    def forward(call: Call) -> Iterator[None]:
        engine = call.args[0]
        if engine not in seen:
            seen.add(engine)
            for group, role in _groups(engine):
                roles.declare(group, role, "deepspeed")
        passes.begin(engine.module)
        try:
            yield
        finally:
            passes.end(engine.module, call.error)

    def backward(call: Call) -> Iterator[None]:
        with probe.phase(call, "backward"):  # it reduces gradients after autograd has returned
            yield

    def update(call: Call) -> Iterator[None]:
        # ZeRO steps the optimizer once for each parameter group, or not at all after an overflow,
        # and then gathers the new weights.
        engine = vars(call.args[0])
        optimizer = engine.get("basic_optimizer") or engine["optimizer"]
        return optimizers.as_one_step(probe, call, optimizer)

    def patch(module: Any) -> None:
        origins.Seen.deepspeed = True
        probe.on_undo(lambda: setattr(origins.Seen, "deepspeed", False))
        probe.observe(module.DeepSpeedEngine, "forward", forward)
        probe.observe(module.DeepSpeedEngine, "backward", backward)
        probe.observe(module.DeepSpeedEngine, "_take_model_step", update)

    probe.when_imported("deepspeed.runtime.engine", patch)


def _groups(engine: Any) -> Iterator[tuple[Any, str]]:
    """Only those that the engine holds: asking DeepSpeed's registry for one may create it."""
    made = vars(engine)
    replicas = "sharded_data" if engine.zero_optimization_stage() else "data"
    yield made.get("seq_data_parallel_group"), replicas
    yield made.get("data_parallel_group"), "data"
    for parameter in engine.module.parameters():  # ZeRO-3 gathers each on a group of its own choice
        yield getattr(parameter, "ds_process_group", None), "sharded_data"
        yield getattr(parameter, "ds_zero_param_process_group", None), "sharded_data"
    sequence = made.get("seq_parallel_group")
    yield sequence, "context"
    if (tensor := _ask(made.get("mpu"), _TENSOR)) is not sequence:  # Ulysses gives both names
        yield tensor, "tensor"
    yield _ask(made.get("mpu"), _PIPELINE), "pipeline"
    for group in (made.get("expert_parallel_group") or {}).values():
        yield group, "expert"
    for group in (made.get("expert_data_parallel_group") or {}).values():
        yield group, replicas


def _ask(mpu: object, getters: tuple[str, ...]) -> Any:
    for name in getters:
        with contextlib.suppress(AttributeError, AssertionError):  # it has no such group
            return getattr(mpu, name)()
    return None
