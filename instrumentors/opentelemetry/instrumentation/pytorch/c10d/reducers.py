"""Makes a DDP model's group outlive its reducer. torch 2.8 to 2.16.

Whatever frees a Gloo group waits for its threads. The group's Python object releases the GIL for
that, and torch 2.8's reducer doesn't. Those threads need the GIL to run our callback, or to free a
tensor that we have seen, so a job that drops its model right after a collective could hang.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torch_otel.probe import Call, Probe

_group_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""An entry goes just after its key's C++ object does."""


def install(probe: Probe) -> None:
    def hold_group(call: Call) -> Iterator[None]:
        yield
        fields = vars(call.args[0])
        for name in ("reducer", "logger"):  # the logger shares the reducer
            if fields.get(name) is not None:
                _group_of[fields[name]] = fields["process_group"]

    probe.observe(DistributedDataParallel, "_ddp_init_helper", hold_group)
    probe.observe(DistributedDataParallel, "_update_process_group", hold_group)
