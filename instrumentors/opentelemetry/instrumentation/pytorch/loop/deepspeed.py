"""DeepSpeed's engine: its phases, its groups and its traffic. Private parts: DeepSpeed 0.20."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from opentelemetry.instrumentation.pytorch import modules, origins, roles
from opentelemetry.instrumentation.pytorch.loop import optimizers
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses

from torch_otel.probe import Call, Probe, stored

# Where DeepSpeed's and Megatron's `mpu` objects keep their groups. Their getters may be the job's code.
_TENSOR = ("slice_proc_group", "_TENSOR_MODEL_PARALLEL_GROUP", "_MODEL_PARALLEL_GROUP")
_PIPELINE = ("pp_proc_group", "_PIPELINE_MODEL_PARALLEL_GROUP", "_PIPE_PARALLEL_GROUP")


def install(probe: Probe) -> None:
    passes = ForwardPasses(probe)
    seen: WeakSet[Any] = WeakSet()

    def forward(call: Call) -> Iterator[None]:
        engine = call.args[0]
        if engine not in seen:
            seen.add(engine)
            for group, role in _groups(engine):
                roles.declare(group, role, "deepspeed")
        passes.begin(engine.module, (call.args[1:], call.keywords))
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
        basic = engine.get("basic_optimizer")
        return optimizers.as_one_step(probe, call, engine["optimizer"] if basic is None else basic)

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
    for parameter in modules.parameters(engine.module):  # ZeRO-3 gathers each on its own group
        yield stored.field(parameter, "ds_process_group"), "sharded_data"
        yield stored.field(parameter, "ds_zero_param_process_group"), "sharded_data"
    sequence = made.get("seq_parallel_group")
    yield sequence, "context"
    if (tensor := _group_in(made.get("mpu"), _TENSOR)) is not sequence:  # Ulysses gives both names
        yield tensor, "tensor"
    yield _group_in(made.get("mpu"), _PIPELINE), "pipeline"
    for group in (made.get("expert_parallel_group") or {}).values():
        yield group, "expert"
    for group in (made.get("expert_data_parallel_group") or {}).values():
        yield group, replicas


def _group_in(mpu: object, names: tuple[str, ...]) -> Any:
    found = (stored.field(mpu, name) for name in names)
    return next((group for group in found if group is not None), None)
