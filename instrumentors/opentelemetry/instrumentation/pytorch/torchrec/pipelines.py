"""Train pipelines, whose `progress` is a step, and `DistributedModelParallel`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.loop.data import Watcher
from opentelemetry.instrumentation.pytorch.observing import Call, observe_subclasses, operation
from opentelemetry.instrumentation.pytorch.torchrec import plans
from opentelemetry.instrumentation.pytorch.torchrec.reading import (
    MOST_DESCRIBED,
    attempt,
    class_name,
    text,
)

from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model import names
from torch_otel.model.records import Attributes, Operation

_ESTIMATED_AS = {
    "PrefetchTrainPipelineSparseDist": "train_prefetch_sparse_dist",
    "TrainPipelineSparseDist": "train_sparse_dist",
    "TrainPipelineBase": "train_base",
}
"""The `PipelineType` that tells the storage estimator about each family."""


def install(patches: Patches, runtime: Runtime) -> None:
    watcher = Watcher(runtime)

    def construct(call: Call) -> Iterator[None]:
        pipeline = call.args[0]
        runtime.recorder.crash_notes[names.PIPELINE_CLASS] = class_name(pipeline)
        attributes = {**_scalar_options(call), names.PIPELINE_CLASS: class_name(pipeline)}
        families = (_ESTIMATED_AS.get(cls.__name__) for cls in type(pipeline).__mro__)
        if family := next(filter(None, families), None):
            attributes[names.PIPELINE_TYPE] = family
        return operation(runtime.recorder, call, names.PIPELINE_INIT, attributes)

    def progress(call: Call) -> Iterator[None]:
        pipeline, steps = call.args[0], runtime.recorder.steps
        iterator = call.argument(1, "dataloader_iter")
        # One that has already met the iterator bare must go on seeing it so.
        if iterator is not None and getattr(pipeline, "_dataloader_iter", None) is not iterator:
            call.replace(1, "dataloader_iter", watcher.watch(pipeline, iterator))
        step = steps.declare(mode=_mode(pipeline))
        steps.open.attributes[names.PIPELINE_CLASS] = class_name(pipeline)
        runtime.recorder.crash_notes[names.PIPELINE_CLASS] = class_name(pipeline)
        yield
        if step is None:
            return
        # A staged pipeline ends with None. One that trained may return the model's None.
        idle = not (step.passes or step.optimizers)
        if isinstance(call.error, StopIteration) or (
            idle and not call.error and call.result is None
        ):
            steps.cancel_declared(step)
        else:
            steps.end_declared(step, call.error)

    def shard(call: Call) -> Iterator[None]:
        def describe(record: Operation) -> None:
            plan = vars(call.args[0]).get("_plan") or _bound(call).get("plan")
            if plan is not None and (found := attempt(lambda: plans.fingerprint(plan), "plan")):
                record.attributes[names.PLAN_FINGERPRINT] = found
                runtime.recorder.crash_notes[names.PLAN_FINGERPRINT] = found

        attributes = {names.MODEL_PARALLEL_PREFIX + "class": class_name(call.args[0])}
        yield from operation(
            runtime.recorder, call, names.MODEL_PARALLEL_INIT, attributes, describe
        )

    def patch_pipelines(module: Any) -> None:
        observe_subclasses(patches, module.TrainPipeline, "__init__", construct)
        observe_subclasses(patches, module.TrainPipeline, "progress", progress)

    patches.when_imported("torchrec.distributed.train_pipeline.train_pipelines", patch_pipelines)
    patches.when_imported(
        "torchrec.distributed.model_parallel",
        lambda module: observe_subclasses(
            patches, module.DistributedModelParallel, "__init__", shard
        ),
    )


def _mode(pipeline: Any) -> str:
    training = getattr(getattr(pipeline, "_model", None), "training", True)
    return "train" if training and not class_name(pipeline).startswith("Eval") else "evaluate"


def _bound(call: Call) -> dict[str, Any]:
    try:
        bound = inspect.signature(type(call.args[0]).__init__).bind(*call.args, **call.kwargs)
    except TypeError:  # the constructor will say so itself
        return {}
    bound.apply_defaults()
    return {**bound.arguments, **call.kwargs}


def _scalar_options(call: Call) -> Attributes:
    scalars = [
        (name, value if isinstance(value, int | float) else text(value))
        for name, value in _bound(call).items()
        if isinstance(value, int | float | str | torch.device)
    ]
    return {names.PIPELINE_PREFIX + name: value for name, value in scalars[:MOST_DESCRIBED]}
