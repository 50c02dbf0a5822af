"""The global step of Hugging Face's Trainer and of Lightning. Detection finds their steps."""

from __future__ import annotations

from typing import Any

from torch_otel.probe import (
    Call,
    Probe,
)


def install(probe: Probe) -> None:
    def hugging_face_step(call: Call) -> None:
        probe.loop.set_global_step(int(call.argument(2, "state").global_step))

    def lightning_batch(call: Call) -> None:
        probe.loop.set_global_step(int(call.args[0].trainer.global_step))

    def patch_hugging_face(module: Any) -> None:
        probe.observe(module.CallbackHandler, "on_step_begin", hugging_face_step)

    def patch_lightning(module: Any) -> None:
        probe.observe(module._TrainingEpochLoop, "advance", lightning_batch)  # Lightning 2

    probe.when_imported("transformers.trainer_callback", patch_hugging_face)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        probe.when_imported(f"{package}.loops.training_epoch_loop", patch_lightning)
