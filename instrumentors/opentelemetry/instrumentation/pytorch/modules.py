"""Reads a model from what torch stores in it. Its own methods and properties may be the job's code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torch_otel.probe import stored


def named_modules(model: object) -> Iterator[tuple[str, Any]]:
    """As `Module.named_modules`."""
    seen, pending = set(), [("", model)]
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = stored.field(module, "_modules", {}).items()
            pending += reversed([(f"{path}.{name}".lstrip("."), each) for name, each in children])


def own_parameters(module: object) -> list[Any]:
    """Without its children's."""
    return [p for _, p in stored.field(module, "_parameters", {}).items() if p is not None]


def parameters(model: object) -> list[Any]:
    """Each once, even where weights are tied."""
    found = (p for _, module in named_modules(model) for p in own_parameters(module))
    return list({id(parameter): parameter for parameter in found}.values())


def is_lazy(parameter: object) -> bool:
    return stored.is_a(parameter, torch.nn.parameter.UninitializedTensorMixin)


def is_training(module: object) -> bool | None:
    """None where it has no mode of its own, as with a frozen script."""
    mode = stored.field(module, "training")
    if mode is None and (script := stored.field(module, "_c")) is not None:
        mode = getattr(script, "training", None)  # TorchScript keeps it in C++
    return mode if type(mode) is bool else None
