"""The global step of Hugging Face's Trainer and of Lightning. Detection finds their steps."""

from __future__ import annotations

from typing import Any

from opentelemetry.instrumentation.pytorch.observing import Call, observe

from torch_otel.capture.patches import Patches
from torch_otel.lifecycle.runtime import Runtime


def install(patches: Patches, runtime: Runtime) -> None:
    def hugging_face_step(call: Call) -> None:
        runtime.recorder.steps.set_global(int(call.argument(2, "state").global_step))

    def lightning_batch(call: Call) -> None:
        runtime.recorder.steps.set_global(int(call.args[0].trainer.global_step))

    def patch_hugging_face(module: Any) -> None:
        observe(patches, module.CallbackHandler, "on_step_begin", hugging_face_step)

    def patch_lightning(module: Any) -> None:
        observe(patches, module._TrainingEpochLoop, "advance", lightning_batch)  # Lightning 2

    patches.when_imported("transformers.trainer_callback", patch_hugging_face)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches.when_imported(f"{package}.loops.training_epoch_loop", patch_lightning)
