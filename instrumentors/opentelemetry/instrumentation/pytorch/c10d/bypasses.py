"""Notices communication that goes round c10d. A rank waits for that inside what looks like compute."""

from __future__ import annotations

import functools
from typing import Any

from torch_otel.model import names
from torch_otel.probe import Call, Probe

_SET_UP = {
    "torch.distributed._symmetric_memory": (
        "symmetric memory",
        ("rendezvous", "get_symm_mem_workspace", "enable_symm_mem_for_group"),
    ),
    "deep_ep": ("DeepEP", ("Buffer.__init__",)),
}
"""By module: what to call it, and the functions of which one must run before it communicates."""


def install(probe: Probe) -> None:
    def patch(library: str, functions: tuple[str, ...], module: Any) -> None:
        def note(call: Call) -> None:
            probe.process.add_run_notes({names.RUN_UNSEEN_COMMUNICATION: library})

        for path in functions:
            kind, _, name = path.rpartition(".")
            if hasattr(owner := getattr(module, kind, module), name):
                probe.observe(owner, name, note)

    for module, (library, functions) in _SET_UP.items():
        probe.when_imported(module, functools.partial(patch, library, functions))
