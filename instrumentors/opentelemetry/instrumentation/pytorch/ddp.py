"""DistributedDataParallel: its constructor, forward pass, statistics and collectives."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from opentelemetry.instrumentation.pytorch import modules, origins, roles
from opentelemetry.instrumentation.pytorch.checks import Checks
from opentelemetry.instrumentation.pytorch.loop.phases import ForwardPasses
from opentelemetry.instrumentation.pytorch.origins import Scope
from torch.nn.parallel import DistributedDataParallel

from torch_otel.model import ddp_data, names
from torch_otel.model.limits import MOST_TEXT
from torch_otel.model.records import Attributes, Place
from torch_otel.probe import (
    Call,
    Probe,
    stored,
)

_WAITING = Scope("ddp", blocking=True)
_MOST_LISTED = 256
_ALWAYS_SAMPLED, _SAMPLE_RATE = 10, 100
"""DDP takes statistics in its first iterations, and then in every hundredth. torch 2.8 to 2.16."""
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
    sample_rate: int = 1
    """1 for a model that is older than our patches, since DDP won't say."""
    unsampled: int = 0
    """How many synchronized passes are to come before DDP has new statistics."""
    iteration: int = 0
    made_at: Place | None = None
    broadcasts: deque[float] = field(default_factory=lambda: deque(maxlen=_ALWAYS_SAMPLED))
    """How long the latest of its buffers took."""
    broadcast_count: int = 0
    step_key: object = None
    """Of the step with the model's last synchronized pass, which the next statistics describe."""


def install(probe: Probe) -> None:
    if not torch.distributed.is_available():
        return
    models: WeakKeyDictionary[Any, _Seen] = WeakKeyDictionary()
    passes = ForwardPasses(probe)

    def construct(call: Call) -> Iterator[None]:
        model = call.args[0]
        with probe.operation(call, names.DDP_INIT, {names.DDP_CLASS: type(model).__name__}) as init:
            yield from origins.within(_WAITING)
            init.attributes.update(_construction(model, call.argument(1, "module")))
        if call.error is None:
            roles.declare(model.process_group, "data", "ddp")
            models[model] = seen = _Seen(_SAMPLE_RATE, made_at=probe.users_place())
            if checks := Checks.current:
                checks.replicas.wrapped(model, seen.made_at)

    def set_sample_rate(call: Call) -> Iterator[None]:
        yield
        if call.error is None and (seen := models.get(call.args[0])):
            seen.sample_rate, seen.unsampled = call.argument(1, "sample_rate"), 0

    def pre_forward(call: Call) -> Iterator[None]:
        model = call.args[0]
        origins.Seen.buckets = 0
        if (seen := models.get(model)) is None:  # it is older than our patches, or a copy
            seen = models[model] = _Seen()
        if not seen.unsampled:  # now and then is enough
            roles.declare(model.process_group, "data", "ddp")
        passes.begin(model, (call.args[1:], call.keywords))
        if (trains := torch.is_grad_enabled()) and (checks := Checks.current):
            checks.replicas.called(model)
        yield from origins.within(_WAITING)
        if call.error is not None:
            passes.end(model, call.error)
        elif trains and model.require_backward_grad_sync:
            _publish(probe, model, seen)

    def run_forward(call: Call) -> Iterator[None]:
        yield
        passes.end(call.args[0], call.error)

    def prepare_reducer(call: Call) -> None:
        if checks := Checks.current:
            checks.replicas.will_reduce(call.args[0])

    def housekeeping(call: Call) -> Iterator[None]:
        return origins.within(_WAITING)

    def sync_buffers(call: Call) -> Iterator[None]:
        """Packing and unpacking them may take longer than sending them does."""
        start = probe.now()
        yield from origins.within(_WAITING)
        if seen := models.get(call.args[0]):
            seen.broadcasts.append(probe.now() - start)
            seen.broadcast_count += 1
            if seen.broadcast_count.bit_count() == 1 and (step := probe.loop.step_number):
                usual = sorted(seen.broadcasts)[(len(seen.broadcasts) - 1) // 2]
                entry = {
                    "seconds": usual * seen.broadcast_count / (step + 1),
                    "place": seen.made_at,
                }
                probe.process.observe("buffers", [entry])

    def shadow_iteration(call: Call) -> Iterator[None]:
        yield from origins.within(_WAITING)
        if call.error is None:
            probe.loop.shadow_step()

    def comm_hook(call: Call) -> Iterator[None]:
        return origins.within(origins.of_bucket(call.args[1].index()))

    def register_comm_hook(call: Call) -> Iterator[None]:
        # DDP has checked and logged the user's own function by now. The reducer alone gets ours.
        call.replace(2, "comm_hook", probe.observed(call.argument(2, "comm_hook"), comm_hook))
        yield

    ddp = DistributedDataParallel
    probe.observe(ddp, "__init__", construct)
    # The rest are private: torch 2.8 to 2.16. Dynamo treats `forward` by the file that defines it,
    # so a wrapper there would change how a compiled model breaks.
    probe.observe(ddp, "_run_ddp_forward", run_forward)
    probe.observe(ddp, "_pre_forward", pre_forward)
    probe.observe(ddp, "_set_ddp_runtime_logging_sample_rate", set_sample_rate)
    probe.observe(ddp, "_sync_buffers", sync_buffers)
    probe.observe(ddp, "_check_global_requires_backward_grad_sync", housekeeping)
    probe.observe(ddp, "_match_all_reduce_for_bwd_pass", shadow_iteration)
    probe.observe(torch.distributed.Reducer, "_delay_all_reduce", housekeeping)
    probe.observe(torch.distributed.Reducer, "prepare_for_backward", prepare_reducer)
    probe.observe(torch.distributed, "_register_comm_hook", register_comm_hook)
    probe.on_undo(lambda: setattr(origins.Seen, "buckets", None))


def _construction(model: Any, module: Any) -> Attributes:
    """DDP's own data, or when it failed before it had any, what tells the ranks' models apart."""
    if vars(model).get("logger") is not None:
        values = ddp_data.read(model)
    elif stored.is_a(module, torch.nn.Module):
        trained = [
            p for p in modules.parameters(module) if p.requires_grad and not modules.is_lazy(p)
        ]
        values = {
            "module_name": type(module).__name__,
            "num_parameter_tensors": len(trained),
            "total_parameter_size_bytes": sum(p.numel() * p.element_size() for p in trained),
        }
    else:
        values = {}
    return {names.DDP + key: _bounded(value) for key, value in values.items()}


def _publish(probe: Probe, model: Any, seen: _Seen) -> None:
    """DDP computes a sampled iteration's statistics as the next one begins."""
    described, seen.step_key = seen.step_key, probe.loop.step_key()
    if seen.unsampled:
        seen.unsampled -= 1
        return
    if vars(model).get("logger") is None:
        return
    iteration = model.logger._get_ddp_logging_data().ints_map.get("iteration", 0)
    if iteration == seen.iteration:
        return
    seen.iteration = iteration
    if iteration >= _ALWAYS_SAMPLED:
        seen.unsampled = seen.sample_rate - iteration % seen.sample_rate - 1
    values = {names.DDP + key: value for key, value in ddp_data.read(model).items()}
    labels = {names.DDP_MODULE: values[names.DDP_MODULE]}
    current = {metric: values[metric.name] for metric in _STATISTICS if metric.name in values}
    for metric, value in current.items():
        probe.measure(metric, value, labels)
    if hook := values.get(names.DDP_COMM_HOOK.name):
        probe.measure(names.DDP_COMM_HOOK, 1, {**labels, names.DDP_COMM_HOOK.name: hook})
    if described is not None:
        attributes = {metric.name: value for metric, value in current.items()}
        for name in (names.DDP_COMM_HOOK.name, names.DDP + "rebuilt_bucket_sizes"):
            if name in values:
                attributes[name] = _bounded(values[name])
        probe.loop.annotate_step(attributes, described)


def _bounded(value: Any) -> Any:
    if isinstance(value, str):
        return value[:MOST_TEXT]
    return value[:_MOST_LISTED] if isinstance(value, list) else value
