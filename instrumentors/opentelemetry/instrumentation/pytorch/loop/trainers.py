"""Hugging Face's Trainer and Lightning: step numbers, evaluation and FLOPs. Detection finds their steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch_otel.model import names
from torch_otel.probe import Call, Probe


def install(probe: Probe) -> None:
    def hugging_face_step(call: Call) -> None:
        probe.loop.set_global_step(int(call.argument(2, "state").global_step))

    def hugging_face_flops(call: Call) -> Iterator[None]:
        yield
        if isinstance(call.result, int | float):
            probe.loop.add_trainer_flops(call.result)

    def hugging_face_event(call: Call) -> Iterator[None]:
        yield
        if getattr(call.result, "should_training_stop", False):
            probe.loop.trainer_is_stopping()

    def lightning_batch(call: Call) -> None:
        probe.loop.set_global_step(int(call.args[0].trainer.global_step))

    def evaluate(call: Call) -> Iterator[None]:
        with probe.operation(call, names.EVALUATION, probe.call_site()):
            yield

    def patch_callbacks(module: Any) -> None:
        probe.observe(module.CallbackHandler, "on_step_begin", hugging_face_step)
        probe.observe(module.CallbackHandler, "call_event", hugging_face_event)

    def patch_trainer(module: Any) -> None:
        probe.observe(module.Trainer, "evaluate", evaluate)
        probe.observe(module.Trainer, "floating_point_ops", hugging_face_flops)

    def patch_training_loop(module: Any) -> None:
        probe.observe(module._TrainingEpochLoop, "advance", lightning_batch)  # Lightning 2

    def patch_evaluation_loop(module: Any) -> None:
        probe.observe(module._EvaluationLoop, "run", evaluate)  # Lightning 2

    probe.when_imported("transformers.trainer_callback", patch_callbacks)
    probe.when_imported("transformers.trainer", patch_trainer)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        probe.when_imported(f"{package}.loops.training_epoch_loop", patch_training_loop)
        probe.when_imported(f"{package}.loops.evaluation_loop", patch_evaluation_loop)
