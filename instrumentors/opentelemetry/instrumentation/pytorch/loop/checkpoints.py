"""Checkpoint saves and loads: a span and a wait counter."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from weakref import WeakSet

import torch

from torch_otel.model import names
from torch_otel.probe import Call, Hook, Probe, stored, wait_counter

_PACKAGE = "torch.distributed.checkpoint"
_SAVE, _LOAD = names.CHECKPOINT_SAVE, names.CHECKPOINT_LOAD
_LIGHTNING = [(_SAVE, "Trainer.save_checkpoint")]
_LIBRARIES = {
    "safetensors.torch": [(_SAVE, "save_file"), (_SAVE, "save_model"), (_LOAD, "load_file")],
    "transformers.trainer": [(_SAVE, "Trainer._save_checkpoint"), (_SAVE, "Trainer.save_model")],
    "accelerate.accelerator": [
        (_SAVE, "Accelerator.save_state"),
        (_LOAD, "Accelerator.load_state"),
    ],
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
    "deepspeed.runtime.engine": [
        (_SAVE, "DeepSpeedEngine.save_checkpoint"),
        (_LOAD, "DeepSpeedEngine.load_checkpoint"),
    ],
}
"""By module. A trainer's own call also takes in gathering the state, and its barriers."""
_background_saves: WeakSet[Future[Any]] = WeakSet()


def is_saving(waited_for: object) -> bool:
    return stored.is_a(waited_for, Future) and waited_for in _background_saves


def install(probe: Probe) -> None:
    def hook(name: str, api: str, file_at: int | None = None) -> Hook:
        def checkpoint(call: Call) -> Iterator[None]:
            # Datasets load samples with `torch.load`, and pickling a tensor saves it to memory.
            if (
                probe.loop.fetching
                or probe.process.is_loader_worker
                or _Running.covers_this_thread()
            ):
                return
            if file_at is not None and stored.is_a(call.argument(file_at, "f"), io.BytesIO):
                return
            attributes = {names.CHECKPOINT_API: api, **probe.call_site()}
            with wait_counter(name), _Running(), probe.operation(call, name, attributes):
                yield
            if stored.is_a(
                future := stored.field(call.result, "upload_completion", call.result), Future
            ):
                _background_saves.add(future)

        return checkpoint

    def patch_saver(module: Any) -> None:
        waiting = hook(_SAVE, f"{_PACKAGE}.async_save.result")

        def await_save(call: Call) -> Iterator[None] | None:
            return waiting(call) if is_saving(call.args[0]) and not call.args[0].done() else None

        for function in ("save", "async_save"):
            probe.observe(module, function, hook(_SAVE, f"{_PACKAGE}.{function}"))
        probe.observe(Future, "result", await_save)

    def patch_loader(module: Any) -> None:
        probe.observe(module, "load", hook(_LOAD, f"{_PACKAGE}.load"))

    def patch_library(calls: list[tuple[str, str]]) -> Callable[[Any], None]:
        def patch(module: Any) -> None:
            for name, path in calls:
                owner, _, function = path.rpartition(".")
                api = f"{module.__name__.partition('.')[0]}.{path}"
                probe.observe(
                    getattr(module, owner) if owner else module, function, hook(name, api)
                )

        return patch

    def quiet_writer(module: Any) -> None:
        def write_item(call: Call) -> Iterator[None]:
            with _Running():  # it may be on a thread of its own, and calls `torch.save` per tensor
                yield

        probe.observe(module, "_write_item", write_item)  # torch 2.8 to 2.16

    probe.observe(torch, "save", hook(_SAVE, "torch.save", file_at=1))
    probe.observe(torch, "load", hook(_LOAD, "torch.load", file_at=0))
    probe.when_imported(f"{_PACKAGE}.state_dict_saver", patch_saver)
    probe.when_imported(f"{_PACKAGE}.state_dict_loader", patch_loader)
    probe.when_imported(f"{_PACKAGE}.filesystem", quiet_writer)
    for module, calls in _LIBRARIES.items():
        probe.when_imported(module, patch_library(calls))


class _Running:
    _local = threading.local()

    @classmethod
    def covers_this_thread(cls) -> bool:
        return bool(getattr(cls._local, "depth", 0))

    def __enter__(self) -> None:
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def __exit__(self, *exception: object) -> None:
        self._local.depth -= 1
