"""DistributedDataParallel: its constructor, forward pass, statistics and collectives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from opentelemetry.instrumentation.pytorch import origins
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses
from opentelemetry.instrumentation.pytorch.observing import Call, observe, observed, operation
from opentelemetry.instrumentation.pytorch.origins import Scope
from torch.nn.parallel import DistributedDataParallel

from torch_otel import ddp_data
from torch_otel.capture.patches import Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model import names
from torch_otel.model.records import MOST_TEXT, Attributes, Operation

_WAITING = Scope("ddp", blocking=True)
_MOST_LISTED = 256
_STATISTICS = (
    names.DDP_ITERATION,
    names.DDP_FORWARD,
    names.DDP_BACKWARD,
    names.DDP_COMMUNICATION,
    names.DDP_OVERLAP,
    names.DDP_UNUSED,
    names.DDP_REBUILT,
    names.DDP_BUCKETS,
)


@dataclass
class _Seen:
    iteration: int = 0
    step_attributes: Attributes | None = None
    """Of the step with the model's last synchronized pass, which the next statistics describe."""


def install(patches: Patches, runtime: Runtime) -> None:
    if not torch.distributed.is_available():
        return
    models: WeakKeyDictionary[Any, _Seen] = WeakKeyDictionary()
    passes = ForwardPasses(runtime)

    def construct(call: Call) -> Iterator[None]:
        def describe(record: Operation) -> None:
            record.attributes.update(_construction(call.args[0], call.argument(1, "module")))

        attributes = {names.DDP_CLASS: type(call.args[0]).__name__}
        scope = origins.within(_WAITING)
        for _ in operation(runtime.recorder, call, names.DDP_INIT, attributes, describe):
            next(scope)
            yield
            next(scope, None)

    def pre_forward(call: Call) -> Iterator[None]:
        model = call.args[0]
        origins.Marks.buckets = 0
        passes.begin(model)
        yield from origins.within(_WAITING)
        if call.error is not None:
            passes.end(model, call.error)
        elif torch.is_grad_enabled() and model.require_backward_grad_sync:
            _publish(runtime.recorder, model, models.setdefault(model, _Seen()))

    def run_forward(call: Call) -> Iterator[None]:
        yield
        passes.end(call.args[0], call.error)

    def housekeeping(call: Call) -> Iterator[None]:
        return origins.within(_WAITING)

    def delayed_buckets(call: Call) -> Iterator[None]:
        return origins.within(Scope("ddp"))

    def shadow_iteration(call: Call) -> Iterator[None]:
        yield from origins.within(_WAITING)
        if call.error is None and runtime.recorder.steps.last:
            runtime.recorder.steps.shadow()

    def comm_hook(call: Call) -> Iterator[None]:
        return origins.within(Scope("ddp", (names.DDP_BUCKET, call.args[1].index())))

    def register_comm_hook(call: Call) -> Iterator[None]:
        # DDP has checked and logged the user's own function by now. The reducer alone gets ours.
        call.replace(2, "comm_hook", observed(patches, call.argument(2, "comm_hook"), comm_hook))
        yield

    ddp = DistributedDataParallel
    observe(patches, ddp, "__init__", construct)
    # The rest are private: torch 2.8 to 2.16. Dynamo treats `forward` by the file that defines it,
    # so a wrapper there would change how a compiled model breaks.
    observe(patches, ddp, "_run_ddp_forward", run_forward)
    observe(patches, ddp, "_pre_forward", pre_forward)
    observe(patches, ddp, "_sync_buffers", housekeeping)
    observe(patches, ddp, "_check_global_requires_backward_grad_sync", housekeeping)
    observe(patches, ddp, "_match_all_reduce_for_bwd_pass", shadow_iteration)
    observe(patches, torch.distributed.Reducer, "_delay_all_reduce", delayed_buckets)
    observe(patches, torch.distributed, "_register_comm_hook", register_comm_hook)
    patches.on_undo(lambda: setattr(origins.Marks, "buckets", None))


def _construction(model: Any, module: Any) -> Attributes:
    """DDP's own data, or when it failed before it had any, what tells the ranks' models apart."""
    if vars(model).get("logger") is not None:
        values = ddp_data.read(model)
    elif isinstance(module, torch.nn.Module):
        trained = [
            p for p in module.parameters() if p.requires_grad and not torch.nn.parameter.is_lazy(p)
        ]
        values = {
            "module_name": type(module).__name__,
            "num_parameter_tensors": len(trained),
            "total_parameter_size_bytes": sum(p.numel() * p.element_size() for p in trained),
        }
    else:
        values = {}
    return {names.DDP + key: _bounded(value) for key, value in values.items()}


def _publish(recorder: Recorder, model: Any, seen: _Seen) -> None:
    """DDP computes a sampled iteration's statistics as the next one begins."""
    described, seen.step_attributes = seen.step_attributes, recorder.steps.open.attributes
    if vars(model).get("logger") is None:
        return
    iteration = model.logger._get_ddp_logging_data().ints_map.get("iteration", 0)
    if iteration == seen.iteration:
        return
    seen.iteration = iteration
    values = {names.DDP + key: value for key, value in ddp_data.read(model).items()}
    labels = {names.DDP_MODULE: values[names.DDP_MODULE]}
    current = {metric: values[metric.name] for metric in _STATISTICS if metric.name in values}
    for metric, value in current.items():
        recorder.set_gauge(metric, value + 0, labels)
    if hook := values.get(names.DDP_COMM_HOOK.name):
        recorder.set_gauge(names.DDP_COMM_HOOK, 1, {**labels, names.DDP_COMM_HOOK.name: hook})
    if described is not None:
        described.update({metric.name: value for metric, value in current.items()})
        for name in (names.DDP_COMM_HOOK.name, names.DDP + "rebuilt_bucket_sizes"):
            if name in values:
                described[name] = _bounded(values[name])


def _bounded(value: Any) -> Any:
    if isinstance(value, str):
        return value[:MOST_TEXT]
    return value[:_MOST_LISTED] if isinstance(value, list) else value
