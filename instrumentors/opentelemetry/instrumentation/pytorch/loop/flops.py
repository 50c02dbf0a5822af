"""Estimates a language model's floating-point operations for one token, from its parameters."""

from __future__ import annotations

import torch
from opentelemetry.instrumentation.pytorch import modules

from torch_otel.probe import stored

_LOOKUPS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_TRAINED, _FROZEN = 6, 4
"""For each weight: two operations forward, two for the input's gradient, and two for its own."""


def per_token(model: torch.nn.Module) -> int | None:
    """Without attention's scores. None where a token doesn't meet every weight, or they are hidden."""
    count = 0
    for name, module in modules.named_modules(model):
        if "expert" in name.lower():
            return None
        for parameter in () if stored.is_a(module, *_LOOKUPS) else modules.own_parameters(module):
            if modules.is_lazy(parameter) or _is_flat_shard(parameter):
                return None
            count += parameter.numel() * (_TRAINED if parameter.requires_grad else _FROZEN)
    return count


def _is_flat_shard(parameter: torch.Tensor) -> bool:
    """FSDP1's and ZeRO-3's have the size of this rank's share. A DTensor has its whole size."""
    fields = stored.fields(parameter)
    return any(mark in fields for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))
