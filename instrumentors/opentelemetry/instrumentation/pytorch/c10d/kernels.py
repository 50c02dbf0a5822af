"""Python kernels over dispatcher operators. Private API: torch 2.8 to 2.16.

`BackendSelect` is below autograd, modes and tensor subclasses, and is kept in inference mode.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch.dynamo import unseen

from torch_otel.probe import (
    Function,
    Probe,
)

BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def operators(namespace: str) -> Iterator[tuple[str, Any]]:
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith(f"{namespace}::"):
            name = qualified.partition("::")[2]
            base, _, overload = name.partition(".")
            yield name, getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def redispatch(operator: Any) -> Function:
    proceed = operator._handle.redispatch_boxed

    @unseen
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return proceed(keys & BELOW, *args, **kwargs)

    return kernel


def register(probe: Probe, namespace: str, name: str, kernel: Function) -> None:
    library = torch.library.Library(namespace, "IMPL")
    probe.on_undo(library._destroy)
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    probe.patches.applied.append(f"{namespace}::{name}")
