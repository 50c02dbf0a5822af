"""A rank that is killed can't say so, and torchrun stops its peers before they notice.

So each rank leaves its identity in the folder that torchrun made for it, and the agent writes the
exit of those that died. The agent's `_monitor_workers` is private: torch 2.8 to 2.16.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opentelemetry.instrumentation.pytorch.observing import Call, observe

from torch_otel.identity import Identity
from torch_otel.patches import Patches
from torch_otel.runtime import Runtime

_NOTE = "torch-otel.json"


def leave_note(identity: Identity) -> None:
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    if "attempt_" in error_file and multiprocessing.parent_process() is None:
        with contextlib.suppress(OSError):
            Path(error_file).with_name(_NOTE).write_text(json.dumps(dataclasses.asdict(identity)))


def install(patches: Patches, runtime: Runtime) -> None:
    def monitor(call: Call) -> Iterator[None]:
        yield
        for failure in getattr(call.result, "failures", {}).values():
            if failure.exitcode == -signal.SIGTERM:
                continue  # the agent's own doing
            with contextlib.suppress(OSError, ValueError):  # it died before it joined
                error_file = call.args[0]._pcontext.error_files[failure.local_rank]
                note = json.loads(Path(error_file).with_name(_NOTE).read_text())
                runtime.speak_for(Identity(**note), failure.exitcode)

    def patch(module: Any) -> None:
        observe(patches, module.LocalElasticAgent, "_monitor_workers", monitor)

    patches.when_imported("torch.distributed.elastic.agent.server.local_elastic_agent", patch)
