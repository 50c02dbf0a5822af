"""How many samples a batch holds. It reads shapes only, and never a value."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from itertools import islice

import torch

_DEEPEST, _WIDEST = 4, 16


def samples(batch: object, depth: int = 0) -> int:
    """The leading dimension of the first tensor or array in it. 0 if there is none."""
    if isinstance(batch, torch.Tensor):
        return int(batch.size(0)) if batch.dim() else 0
    if depth > _DEEPEST or batch is None or isinstance(batch, str | bytes | int | float):
        return 0
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        return int(batch.batch_sizes[0])  # always on the CPU
    if isinstance(batch, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return len(batch) if batch.ndim else 0  # type: ignore[attr-defined,arg-type]
    if isinstance(batch, getattr(sys.modules.get("torchrec"), "KeyedJaggedTensor", ())):
        return int(batch.stride())  # type: ignore[attr-defined]
    if type(batch) is list and batch and isinstance(batch[0], str | bytes | int | float):
        return len(batch)
    counts = (samples(part, depth + 1) for part in islice(_parts(batch), _WIDEST))
    return next(filter(None, counts), 0)


def _parts(batch: object) -> Iterable[object]:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, list | tuple):
        return batch
    if dataclasses.is_dataclass(batch):
        return (getattr(batch, field.name, None) for field in dataclasses.fields(batch))
    return getattr(batch, "__dict__", {}).values()
