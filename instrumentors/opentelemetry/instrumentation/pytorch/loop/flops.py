"""Estimates a language model's floating-point operations for one token, from its parameters."""

from __future__ import annotations

import torch

_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_TRAINED, _FROZEN = 6, 4
"""For each weight: two operations forward, two for the input's gradient, and two for its own."""


def per_token(model: torch.nn.Module) -> int | None:
    """Without attention's scores. None where a token doesn't meet every weight, or they are hidden."""
    count = 0
    for name, module in model.named_modules():
        if "expert" in name.lower():
            return None
        for parameter in () if isinstance(module, _LOOKUPS) else module.parameters(recurse=False):
            if torch.nn.parameter.is_lazy(parameter) or _is_flat_shard(parameter):
                return None
            count += parameter.numel() * (_TRAINED if parameter.requires_grad else _FROZEN)
    return count


def _is_flat_shard(parameter: torch.Tensor) -> bool:
    """FSDP1's and ZeRO-3's have the size of this rank's share. A DTensor has its whole size."""
    return any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))
