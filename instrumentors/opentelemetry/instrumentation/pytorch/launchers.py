"""What starts ranks: torchrun's agent, and `mp.spawn`.

A rank that is killed can't say so, and both stop its peers before those notice. So each rank leaves
its identity in a note, and the parent writes the exit of those that died.
"""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_otel.model.identity import Identity
from torch_otel.probe import (
    Call,
    Probe,
    finish_child,
    guarded,
    start_child,
)

_AGENTS_NOTE = "torch-otel.json"
_spawners_folder: str | None = None


def install(probe: Probe) -> None:
    def speak_for(note: Path, exit_code: int) -> None:
        if exit_code != -signal.SIGTERM:  # that is the launcher's own doing
            with contextlib.suppress(OSError, ValueError):  # it died before it joined
                probe.process.speak_for(Identity(**json.loads(note.read_text())), exit_code)

    def monitor(call: Call) -> Iterator[None]:
        yield
        for failure in getattr(call.result, "failures", {}).values():
            error_file = call.args[0]._pcontext.error_files[failure.local_rank]
            speak_for(Path(error_file).parent / _AGENTS_NOTE, failure.exitcode)

    def spawn(call: Call) -> Iterator[None]:
        given = probe.process.inherited_keywords, _notes_folder(os.getpid()), call.argument(0, "fn")
        call.replace(0, "fn", functools.partial(_run_child, *given))
        yield

    def join(call: Call) -> Iterator[None]:
        yield
        if isinstance(call.error, spawning.ProcessExitedException):
            child = call.args[0].processes[call.error.error_index]
            if notes := _notes_folder(os.getpid()):
                speak_for(Path(notes, str(child.pid)), child.exitcode)

    def patch_agent(module: Any) -> None:  # private: torch 2.8 to 2.16
        probe.observe(module.LocalElasticAgent, "_monitor_workers", monitor)

    spawning = sys.modules["torch.multiprocessing.spawn"]
    probe.observe(spawning, "start_processes", spawn)
    probe.observe(spawning.ProcessContext, "join", join)
    probe.when_imported("torch.distributed.elastic.agent.server.local_elastic_agent", patch_agent)


def leave_note(identity: Identity) -> None:
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    if _spawners_folder is not None:
        note = Path(_spawners_folder, str(os.getpid()))
    elif "attempt_" in error_file and multiprocessing.parent_process() is None:
        note = Path(error_file).with_name(_AGENTS_NOTE)
    else:
        return
    with contextlib.suppress(OSError):
        note.write_text(json.dumps(identity._asdict()))


@functools.cache
def _notes_folder(pid: int) -> str | None:
    """One for each parent, which removes it as it exits."""
    try:
        folder = tempfile.mkdtemp(prefix="torch-otel-")
    except OSError:
        return None
    multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    return folder


def _run_child(
    keywords: dict[str, Any] | None, notes: str | None, target: Callable[..., Any], *args: Any
) -> Any:
    """`mp.spawn` starts without our patches, and swallows the exception that ends a child."""
    global _spawners_folder
    _spawners_folder = notes
    if keywords is not None:
        guarded(start_child)(keywords, getattr(target, "__globals__", {}))
    try:
        return target(*args)
    except (Exception, KeyboardInterrupt) as error:
        finish_child(error)
        raise
