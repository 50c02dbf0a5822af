"""Checkpoint saves and loads: a span and a wait counter."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from typing import Any

import torch

from torch_otel.model import names
from torch_otel.probe import (
    Call,
    Hook,
    Probe,
    wait_counter,
)

_PACKAGE = "torch.distributed.checkpoint"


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
            if file_at is not None and isinstance(call.argument(file_at, "f"), io.BytesIO):
                return
            attributes = {names.CHECKPOINT_API: api}
            with wait_counter(name), _Running(), probe.operation(call, name, attributes):
                yield

        return checkpoint

    def patch_saver(module: Any) -> None:
        for function in ("save", "async_save"):
            probe.observe(module, function, hook(names.CHECKPOINT_SAVE, f"{_PACKAGE}.{function}"))

    def patch_loader(module: Any) -> None:
        probe.observe(module, "load", hook(names.CHECKPOINT_LOAD, f"{_PACKAGE}.load"))

    def quiet_writer(module: Any) -> None:
        def write_item(call: Call) -> Iterator[None]:
            with _Running():  # it may be on a thread of its own, and calls `torch.save` per tensor
                yield

        probe.observe(module, "_write_item", write_item)  # torch 2.8 to 2.16

    def tell_torchscript(module: Any) -> None:
        """It knows `torch.save` by its identity. Private: torch 2.8 to 2.16."""
        builtins, key = module._get_builtin_table(), id(torch.save)
        builtins[key] = "aten::save"
        probe.on_undo(lambda: builtins.pop(key, None))

    probe.observe(torch, "save", hook(names.CHECKPOINT_SAVE, "torch.save", file_at=1))
    probe.observe(torch, "load", hook(names.CHECKPOINT_LOAD, "torch.load", file_at=0))
    probe.when_imported("torch.jit._builtins", tell_torchscript)
    probe.when_imported(f"{_PACKAGE}.state_dict_saver", patch_saver)
    probe.when_imported(f"{_PACKAGE}.state_dict_loader", patch_loader)
    probe.when_imported(f"{_PACKAGE}.filesystem", quiet_writer)


class _Running:
    _local = threading.local()

    @classmethod
    def covers_this_thread(cls) -> bool:
        return bool(getattr(cls._local, "depth", 0))

    def __enter__(self) -> None:
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def __exit__(self, *exception: object) -> None:
        self._local.depth -= 1
