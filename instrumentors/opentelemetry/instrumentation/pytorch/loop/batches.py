"""How many samples and tokens a batch holds.

It reads the shapes of the tensors that the batch has stored. It never reads a value, and never
asks the batch, whose `__getitem__` may augment, load or draw.
"""

from __future__ import annotations

import sys
from collections import UserDict
from collections.abc import Mapping
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import torch

from torch_otel.probe import stored

_DEEPEST, _WIDEST = 4, 16
_BOUNDARIES = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q")
"""Where each of a packed batch's sequences begins, and where the last one ends."""
_PACKING_SIGNS = ("position_ids", "seq_idx", "seq_lens", "seq_lengths", "input_pos")
_SCALARS = (str, bytes, int, float)
_CONTAINERS = (dict, list, tuple)


class Contents(NamedTuple):
    """0 is unknown."""

    samples: int = 0
    tokens: int = 0
    """With any padding."""
    packed: bool = False
    """Each of its `samples` may be several sequences, which only its values would tell."""


def contents(batch: Any, batch_size: int | None = None) -> Contents:
    """`batch_size` is how many samples the loader put into it, if that is known."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is torch.Tensor and not first.is_nested and (sizes := first.shape) and sizes[0]:
        return Contents(sizes[0])  # the usual case, with less to look at
    count = _samples(batch, batch_size or 0)
    inputs = _by_name(
        next(iter(stored.parts(batch)), None) if stored.is_a(batch, list, tuple) else batch
    )
    if not (ids := shape(inputs.get("input_ids"))) or _is_ragged(inputs["input_ids"]):
        return Contents(count)
    for name in _BOUNDARIES:
        if (bounds := shape(inputs.get(name))) and prod(bounds) == bounds[-1]:
            return Contents(bounds[-1] - 1, prod(ids))
    flattened = len(ids) == 1 or (ids[0] == 1 and (batch_size or 1) > 1)
    signs = any(name in inputs for name in _PACKING_SIGNS) and "attention_mask" not in inputs
    return Contents(count, prod(ids), flattened or signs)


def is_batch(anything: object) -> bool:
    return _samples(anything, sys.maxsize) > 0


def _samples(batch: Any, batch_size: int, depth: int = 0) -> int:
    """The leading dimension of the first tensor or array in it. 0 if there is none."""
    if (sizes := shape(batch)) is not None:
        return sizes[0] if sizes else 0
    if depth > _DEEPEST or batch is None or stored.is_a(batch, *_SCALARS):
        return 0
    if stored.is_a(batch, torch.nn.utils.rnn.PackedSequence):
        return int(tuple.__getitem__(batch, 1).tolist()[0])  # `batch_sizes` is always on the CPU
    if stored.is_a(batch, *_loaded("torchrec", "KeyedJaggedTensor")):
        return _stride(stored.fields(batch))
    if stored.is_a(batch, *_loaded("tensordict", "TensorDictBase")):
        return int(next(iter(stored.field(batch, "_batch_size") or ()), 0))
    if type(batch) is list and batch and stored.is_a(batch[0], *_SCALARS):
        return len(batch)
    counts = (
        _samples(part, batch_size, depth + 1) for part in islice(stored.parts(batch), _WIDEST)
    )
    count = next(filter(None, counts), 0)
    # What looks its items up for itself may be a view, and store the whole dataset.
    if count > batch_size and not stored.is_a(batch, *_CONTAINERS, UserDict):
        return 0 if any("__getitem__" in vars(kind) for kind in type(batch).__mro__) else count
    return count


def shape(part: Any) -> tuple[int, ...] | None:
    """None for what is no tensor or array, and empty where only its own code could say."""
    kind = type(part)
    if issubclass(kind, torch.Tensor):
        # A subclass that takes over dispatch may be asked for its size too. Torch's own are safe.
        takes_over = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if takes_over and not kind.__module__.startswith("torch."):
            return ()
        return (part.size(0),) if _is_ragged(part) else tuple(torch.Tensor.size(part))
    for array in _loaded("numpy", "ndarray"):
        if issubclass(kind, array):
            return tuple(vars(array)["shape"].__get__(part))
    return None


def _is_ragged(part: Any) -> bool:
    return stored.is_a(part, torch.Tensor) and bool(torch.Tensor.is_nested.__get__(part))


def _stride(jagged: Mapping[str, Any]) -> int:
    """Not `KeyedJaggedTensor.stride`, which computes on tensors and stores the result."""
    if type(stride := jagged.get("_stride")) is int:
        return stride
    if not jagged.get("_keys") or jagged.get("_stride_per_key_per_rank") is not None:
        return 0
    lengths, offsets = shape(jagged.get("_lengths")), shape(jagged.get("_offsets"))
    return (prod(lengths) if lengths else prod(offsets or (1,)) - 1) // len(jagged["_keys"])


def _by_name(inputs: Any) -> Mapping[str, Any]:
    if stored.is_a(inputs, UserDict):  # such as a tokenizer's output
        inputs = stored.field(inputs, "data")
    if not stored.is_a(inputs, dict):
        return {}
    items = islice(dict.items(inputs), _WIDEST**2)
    return {name: value for name, value in items if type(name) is str}


def _loaded(module: str, name: str) -> tuple[type, ...]:
    """That class, unless the job hasn't imported its library."""
    kind = getattr(sys.modules.get(module), name, None)
    return () if kind is None else (kind,)
