"""How many samples and tokens a batch holds. It reads shapes only, and never a value."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import torch

_DEEPEST, _WIDEST = 4, 16
_BOUNDARIES = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q")
"""Where each of a packed batch's sequences begins, and where the last one ends."""
_PACKING_SIGNS = ("position_ids", "seq_idx", "seq_lens", "seq_lengths", "input_pos")


class Contents(NamedTuple):
    """0 is unknown."""

    samples: int = 0
    tokens: int = 0
    """With any padding."""
    packed: bool = False
    """Each of its `samples` may be several sequences, which only its values would tell."""


def contents(batch: object, batch_size: int | None = None) -> Contents:
    """`batch_size` is how many samples the loader put into it, if that is known."""
    inputs = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if type(inputs) is torch.Tensor or not isinstance(inputs, Mapping):
        return Contents(samples(batch))
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or not ids.dim():
        return Contents(samples(batch))
    for name in _BOUNDARIES:
        bounds = inputs.get(name)
        if isinstance(bounds, torch.Tensor) and bounds.dim() and bounds.numel() == bounds.size(-1):
            return Contents(bounds.numel() - 1, ids.numel())
    one_row = ids.dim() == 1 or ids.size(0) == 1
    flattened = one_row and (ids.dim() == 1 or (batch_size or 1) > 1)
    signs = any(name in inputs for name in _PACKING_SIGNS) and "attention_mask" not in inputs
    return Contents(samples(batch), ids.numel(), flattened or signs)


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
