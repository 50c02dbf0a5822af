"""What starts ranks: torchrun's agent, and `mp.spawn`.

A rank that is killed can't say so, and both stop its peers before those notice. So each rank leaves
its identity in a note, and the parent writes the exit of those that died or that it stopped.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_otel.model.identity import digest_of
from torch_otel.probe import (
    Call,
    Probe,
    finish_child,
    guarded,
    start,
)

_AGENTS_FOLDER = "_TORCH_OTEL_AGENTS_NOTES"
_RAY_WAITS_S = 2.0
_spawners_folder: str | None = None


def install(probe: Probe) -> None:
    spoken_for: set[tuple[Path, int]] = set()

    def speak_for(note: Path, pid: int, exit_code: int, stop: tuple[str, float] | None) -> None:
        if (note, pid) not in spoken_for and (exit_code or stop):
            spoken_for.add((note, pid))
            if stop is None and exit_code == -signal.SIGTERM:  # which no launcher had sent
                stop = "signal", probe.now()
            probe.process.speak_for(note, exit_code, stop)

    def start_ranks(call: Call) -> None:
        if folder := _notes_folder(os.getpid()):
            os.environ[_AGENTS_FOLDER] = folder

    def close(call: Call) -> Iterator[None]:
        """The agent ends the ranks that are left, after a failure or because it was signalled."""
        context = call.args[0]
        ranks = {n: each.proc for n, each in getattr(context, "subprocess_handlers", {}).items()}
        alive = {number for number, process in ranks.items() if process.poll() is None}
        signalled = type(sys.exc_info()[1]).__name__ == "SignalException"
        stop = "signal" if signalled else "launcher", probe.now()
        yield
        for number, process in ranks.items():
            if process.returncode is not None:
                note = _agents_note(context, number)
                speak_for(note, process.pid, process.returncode, stop if number in alive else None)

    def monitor(call: Call) -> Iterator[None]:
        yield
        context = call.args[0]._pcontext
        for failure in getattr(call.result, "failures", {}).values():  # of ranks that are functions
            speak_for(
                _agents_note(context, failure.local_rank), failure.pid, failure.exitcode, None
            )
        for number, handler in getattr(context, "subprocess_handlers", {}).items():
            if handler.proc.returncode is None:
                probe.process.look_after(_agents_note(context, number))

    def spawn(call: Call) -> Iterator[None]:
        given = probe.process.inherited_keywords, _notes_folder(os.getpid()), call.argument(0, "fn")
        call.replace(0, "fn", functools.partial(_run_child, *given))
        yield

    def join(call: Call) -> Iterator[None]:
        yield
        failed = spawning.ProcessExitedException, spawning.ProcessRaisedException
        if isinstance(call.error, failed) and (notes := _notes_folder(os.getpid())):
            for index, child in enumerate(call.args[0].processes):
                first = index == call.error.error_index
                if child.exitcode and not (first and isinstance(call.error, failed[1])):
                    stop = None if first else ("launcher", probe.now())
                    speak_for(Path(notes, str(child.pid)), child.pid, child.exitcode, stop)

    def patch_agent(module: Any) -> None:  # private: torch 2.8 to 2.16
        probe.observe(module.LocalElasticAgent, "_monitor_workers", monitor)
        probe.observe(module.LocalElasticAgent, "_start_workers", start_ranks)
        probe.observe(module.PContext, "close", close)

    spawning = sys.modules["torch.multiprocessing.spawn"]
    probe.observe(spawning, "start_processes", spawn)
    probe.observe(spawning.ProcessContext, "join", join)

    def flush_for_ray(call: Call) -> None:
        """Ray Train then kills its workers, and no exit handler runs."""
        probe.process.flush(_RAY_WAITS_S)

    probe.when_imported(
        "ray.train.torch.config", lambda m: probe.observe(m, "_shutdown_torch", flush_for_ray)
    )
    probe.when_imported("torch.distributed.elastic.agent.server.local_elastic_agent", patch_agent)


def _agents_note(context: Any, local_rank: int) -> Path:
    return _note_in(_notes_folder(os.getpid()) or "", context.error_files[local_rank])


def _note_in(folder: str, error_file: str) -> Path:
    """Not beside the error file, which `--log-dir` may put on storage that is slow to map."""
    return Path(folder, digest_of(error_file).hex())


def leave_note(probe: Probe) -> None:
    error_file, folder = os.environ.get("TORCHELASTIC_ERROR_FILE"), os.environ.get(_AGENTS_FOLDER)
    if _spawners_folder is not None:
        note = Path(_spawners_folder, str(os.getpid()))
    elif error_file and folder and multiprocessing.parent_process() is None:
        note = _note_in(folder, error_file)
    else:
        return
    probe.process.leave_note(note)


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
        guarded(start)(keywords)
    try:
        return target(*args)
    except (Exception, KeyboardInterrupt) as error:
        finish_child(error)
        raise
