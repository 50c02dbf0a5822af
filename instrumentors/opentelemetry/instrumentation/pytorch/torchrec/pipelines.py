"""Train pipelines, whose `progress` is a step, and `DistributedModelParallel`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import modules
from opentelemetry.instrumentation.pytorch.loop.data import Watcher
from opentelemetry.instrumentation.pytorch.torchrec import plans
from opentelemetry.instrumentation.pytorch.torchrec.reading import (
    MOST_DESCRIBED,
    attempt,
    class_name,
    text,
)

from torch_otel.model import names
from torch_otel.model.records import Attributes
from torch_otel.probe import (
    Call,
    Probe,
    stored,
)

_ESTIMATED_AS = {
    "PrefetchTrainPipelineSparseDist": "train_prefetch_sparse_dist",
    "TrainPipelineSparseDist": "train_sparse_dist",
    "TrainPipelineBase": "train_base",
}
"""The `PipelineType` that tells the storage estimator about each family."""


def install(probe: Probe) -> None:
    watcher, process = Watcher(probe), probe.process

    def construct(call: Call) -> Iterator[None]:
        pipeline = call.args[0]
        process.add_crash_note(names.PIPELINE_CLASS, class_name(pipeline))
        attributes = {**_scalar_options(call), names.PIPELINE_CLASS: class_name(pipeline)}
        families = (_ESTIMATED_AS.get(cls.__name__) for cls in type(pipeline).__mro__)
        if family := next(filter(None, families), None):
            attributes[names.PIPELINE_TYPE] = family
        with probe.operation(call, names.PIPELINE_INIT, attributes):
            yield

    def progress(call: Call) -> Iterator[None]:
        pipeline, loop = call.args[0], probe.loop
        iterator = call.argument(1, "dataloader_iter")
        # One that has already met the iterator bare must go on seeing it so.
        if iterator is not None and stored.field(pipeline, "_dataloader_iter") is not iterator:
            call.replace(1, "dataloader_iter", watcher.watch(pipeline, iterator))
        process.add_crash_note(names.PIPELINE_CLASS, class_name(pipeline))
        step = loop.declare_step(mode=_mode(pipeline))
        loop.annotate_step({names.PIPELINE_CLASS: class_name(pipeline)})
        if step is None:
            return
        try:
            yield
        finally:
            # A staged pipeline ends with None. One that trained may return the model's None.
            spent = not step.trained and call.error is None and call.result is None
            if spent or stored.is_a(call.error, StopIteration):
                step.cancel()
            else:
                step.end(call.error)

    def shard(call: Call) -> Iterator[None]:
        attributes = {names.MODEL_PARALLEL_PREFIX + "class": class_name(call.args[0])}
        with probe.operation(call, names.MODEL_PARALLEL_INIT, attributes) as operation:
            yield
            plan = vars(call.args[0]).get("_plan") or _bound(call).get("plan")
            if plan is not None and (found := attempt(lambda: plans.fingerprint(plan), "plan")):
                operation.attributes[names.PLAN_FINGERPRINT] = found
                process.add_crash_note(names.PLAN_FINGERPRINT, found)

    def patch_pipelines(module: Any) -> None:
        probe.observe_subclasses(module.TrainPipeline, "__init__", construct)
        probe.observe_subclasses(module.TrainPipeline, "progress", progress)

    probe.when_imported("torchrec.distributed.train_pipeline.train_pipelines", patch_pipelines)
    probe.when_imported(
        "torchrec.distributed.model_parallel",
        lambda module: probe.observe_subclasses(module.DistributedModelParallel, "__init__", shard),
    )


def _mode(pipeline: Any) -> str:
    training = modules.is_training(stored.field(pipeline, "_model")) is not False
    return "train" if training and not class_name(pipeline).startswith("Eval") else "evaluate"


def _bound(call: Call) -> dict[str, Any]:
    try:
        bound = inspect.signature(type(call.args[0]).__init__).bind(*call.args, **call.keywords)
    except TypeError:  # the constructor will say so itself
        return {}
    bound.apply_defaults()
    return {**bound.arguments, **call.keywords}


def _scalar_options(call: Call) -> Attributes:
    scalars = [
        (name, value if isinstance(value, int | float) else text(value))
        for name, value in _bound(call).items()
        if stored.is_a(value, int, float, str, torch.device)
    ]
    return {names.PIPELINE_PREFIX + name: value for name, value in scalars[:MOST_DESCRIBED]}
