"""Runs torch.profiler over a few steps, on request or as `PROFILE_STEPS` plans.

The training thread only starts and stops it. A thread of ours saves the trace and sums it up.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from opentelemetry.instrumentation.pytorch import graphs, modules

from torch_otel.model import settings
from torch_otel.model.profile_request import PROFILED, Request
from torch_otel.probe import Call, Probe, guarded, stored

_EXIT_WAIT_S = 3.0
_MOST_REMEMBERED = 16
_THE_JOBS_OWN = "the job uses a profiler of its own"


class Profiler:
    """One profile at a time. Apart from `take`, only the training thread calls it."""

    running: Any = None
    """torch has one profiler for a process, and this is it while it is ours."""
    current: Profiler | None = None

    def __init__(self, probe: Probe) -> None:
        self._probe, self._pid = probe, os.getpid()
        self._requests: deque[Request] = deque(maxlen=1)
        if steps := settings.step_range(probe.settings.profile_steps or ""):
            self.take(Request(0, "", steps.start, len(steps)))
        self._is_listening = self._job_profiles = self._job_compiles = self._was_retried = False
        self._head: dict[str, Any] = {}
        self._spans: deque[dict[str, Any]] = deque(maxlen=_MOST_REMEMBERED)
        self._summary: list[dict[str, Any]] = []
        self._saving: threading.Thread | None = None
        self._undo, self._marks = contextlib.ExitStack(), contextlib.ExitStack()
        self._began = self._ended = 0.0
        self._until = 0

    def take(self, request: Request) -> None:
        self._requests.append(request)

    def after_step(self, next_step: int) -> None:
        if not self._is_listening:
            self._is_listening = True
            self._probe.process.listen_for_requests(self.take)
        if Profiler.running:
            self._head["steps"], self._ended = next_step - self._head["first"], self._probe.now()
            if next_step >= self._until:
                self._stop()
        elif self._saving and not self._saving.is_alive():
            self._saving = None
            self._spans[-1]["last"] = next_step - 1
            self._tell()
        elif self._requests and not self._saving and next_step >= self._requests[0].first:
            self._start(self._requests.popleft(), next_step)
        if Profiler.running or self._saving:
            self._probe.loop.leave_unmeasured(PROFILED)

    def before_another(self, call: Call) -> None:
        """Ours gives way, since starting a second one would raise in the job."""
        if call.args[0] is not getattr(Profiler.running, "profiler", None):
            self._job_profiles = True
            if Profiler.running:
                self._stop(refusal=_THE_JOBS_OWN)

    def before_compiling(self, call: Call) -> None:
        self._job_compiles = True
        self._marks.close()

    @guarded
    def before_fork(self) -> None:
        """A child would record for life. So we stop, and try once more from the next step."""
        if Profiler.running and _is_main_thread():
            asked = Request(self._head["id"], "", 0, self._until - self._head["first"])
            self._stop(refusal="it starts processes in those steps", is_told=self._was_retried)
            if not self._was_retried:
                self.take(asked)
            self._was_retried = not self._was_retried

    @guarded
    def finish(self) -> None:
        if os.getpid() == self._pid:
            if Profiler.running:
                self._stop(refusal=None if self._head["steps"] else "the job ended first")
            if self._saving:
                self._saving.join(_EXIT_WAIT_S)

    def _start(self, request: Request, step: int) -> None:
        self._head = {"kind": "request", "id": request.id, "first": step, "steps": 0}
        on_gpu = self._probe.process.device_index is not None and torch.cuda.is_initialized()
        if refusal := self._refusal(on_gpu=on_gpu):
            self._tell({**self._head, "refusal": refusal})
            return
        kinds = torch.profiler.ProfilerActivity
        Profiler.running = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_gpu])
        self._until = step + request.steps
        self._spans.append({"kind": "disturbed", "first": step, "last": self._until})
        if on_gpu and "TEARDOWN_CUPTI" not in os.environ:  # or CUPTI stays, and slows each launch
            os.environ["TEARDOWN_CUPTI"] = "1"
            self._undo.callback(os.environ.pop, "TEARDOWN_CUPTI", None)
        try:
            Profiler.running.start()
        except Exception as error:
            Profiler.running = None
            self._undo.close()
            self._tell({**self._head, "refusal": f"torch.profiler could not start: {error}"})
            return
        if not (self._job_compiles or _has_compiled()):  # a hook would have it compile again
            _ModuleNames().install(self._marks)
        self._began = self._ended = self._probe.now()

    def _refusal(self, *, on_gpu: bool) -> str | None:
        if self._job_profiles or torch.autograd._profiler_enabled():
            return _THE_JOBS_OWN
        if not _is_main_thread():
            return "the job trains off its main thread, and torch crashes if a profiled thread ends"
        if on_gpu and graphs.Seen.any:
            return "the job uses CUDA graphs, with which stopping CUPTI can crash it"
        if torch._C._current_graph_task_id() >= 0:
            return "the job's steps end inside the backward pass, where a profiler can't start"
        return None

    def _stop(self, refusal: str | None = None, *, is_told: bool = True) -> None:
        self._marks.close()
        if not _is_main_thread():  # only its own thread can stop it
            return
        profile, Profiler.running = Profiler.running, None
        with self._undo:
            profile.stop()
        if refusal:
            self._tell(*[{**self._head, "refusal": refusal}] * is_told)
            return
        self._was_retried = False
        own, head = self._probe.process.identity, self._head
        path = self._probe.process.run_folder / "profiles"
        path /= f"rank{own.rank}.{own.attempt_id}.step{head['first']}.pt.trace"
        given = profile, path, {**head, "seconds": self._ended - self._began}
        self._saving = threading.Thread(
            target=self._save, args=given, name="torch-otel-profile", daemon=True
        )
        self._saving.start()

    @guarded
    def _save(self, profile: Any, path: Path, head: dict[str, Any]) -> None:
        from torch_otel.model.profile_trace import Trace

        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(path := path.with_name(f"{path.name}.json")))
            with path.open("rb") as file:
                self._tell({**head, "trace": str(path)}, *Trace(file).summary())
        except (OSError, ValueError, RuntimeError) as error:
            self._tell({**head, "refusal": f"its trace could not be saved: {error}"})

    def _tell(self, *entries: dict[str, Any]) -> None:
        """A refusal leaves the last profile as it was."""
        if entries and "refusal" in entries[0]:
            kept = [each for each in self._summary if "refusal" not in each]
            self._summary = [*kept, entries[0]]
        elif entries:
            self._summary = list(entries)
        self._probe.process.observe("profile", [*self._summary, *self._spans.copy()])


class _ModuleNames:
    """Marks each module's forward pass with its name in the outermost module that is running."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._open: list[tuple[int, Any]] = []
        self._thread = threading.get_ident()

    def install(self, undo: contextlib.ExitStack) -> None:
        hooks = torch.nn.modules.module
        undo.callback(hooks.register_module_forward_pre_hook(self._enter).remove)
        undo.callback(hooks.register_module_forward_hook(self._leave, always_call=True).remove)

    def _enter(self, module: object, inputs: object) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._mark(module)

    def _leave(self, module: object, inputs: object, outputs: object) -> None:
        if not torch.compiler.is_compiling() and self._open and self._open[-1][0] == id(module):
            self._open.pop()[1].__exit__(None, None, None)

    @guarded
    def _mark(self, module: object) -> None:
        from torch_otel.model.profile_trace import MODULE

        if id(module) not in self._names:
            is_wrapper = stored.is_a(module, torch.nn.parallel.DistributedDataParallel)
            for path, each in modules.named_modules(module):
                name = path.removeprefix("module").lstrip(".") if is_wrapper else path
                self._names.setdefault(id(each), name or type(each).__name__)
        # Unlike `record_function`, it runs no operator that a mode of the job's would see.
        mark = torch._C._profiler._RecordFunctionFast(MODULE + self._names[id(module)])
        mark.__enter__()
        self._open.append((id(module), mark))


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _has_compiled() -> bool:
    """Private: torch 2.8 to 2.16."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def is_the_jobs_on() -> bool:
    return Profiler.running is None and bool(torch.autograd._profiler_enabled())


def _on_current(method: Callable[..., object]) -> Callable[..., None]:
    """A forked child has a profiler of its own."""

    @functools.wraps(method)
    def call(*arguments: object) -> None:
        if Profiler.current:
            method(Profiler.current, *arguments)

    return call


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_on_current(Profiler.before_fork))  # it can't be taken back


def install(probe: Probe) -> None:
    def begin() -> None:
        Profiler.current = Profiler(probe) if probe.patches.active else None
        Profiler.running = None

    def give_way_to(kind: type, method: str = "__enter__") -> None:
        probe.observe(kind, method, _on_current(Profiler.before_another))

    begin()
    _watch_forks()
    probe.process.after_fork(begin)
    probe.process.before_exit(_on_current(Profiler.finish))
    probe.on_undo(begin)
    probe.on_undo(_on_current(Profiler.finish))
    probe.on_undo(probe.process.after_each_step(_on_current(Profiler.after_step)))
    probe.observe(torch, "compile", _on_current(Profiler.before_compiling))
    give_way_to(torch.autograd.profiler.profile, "_prepare_trace")
    give_way_to(torch.autograd.profiler.emit_itt)
    give_way_to(torch.autograd.profiler.emit_nvtx)
    probe.when_imported(
        "torch.autograd.profiler_legacy", lambda module: give_way_to(module.profile)
    )
