"""What instrumentors report of the process as a whole: its framework, its rank and its end."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch_otel.capture import wait_counters
from torch_otel.capture.guard import guarded
from torch_otel.capture.patching import observing
from torch_otel.capture.patching.framework import Framework
from torch_otel.capture.patching.patches import Patches
from torch_otel.capture.system import loader_workers, places
from torch_otel.export import files
from torch_otel.lifecycle import requests, speaker
from torch_otel.lifecycle.identity import Store, agree, tell_children
from torch_otel.lifecycle.runtime import Runtime
from torch_otel.model.identity import Identity
from torch_otel.model.profile_request import Request
from torch_otel.model.records import Attributes, Facts, LeftWorld, Observed, RunNotes


class Process:
    """This process as a rank. The thread that makes or destroys the default group calls it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def attach(self, framework: Framework) -> Patches | None:
        """Only the first call counts. It gets patches that last until every instrumentor stops."""
        runtime = self._runtime
        if runtime.has_framework:
            return None

        def equip() -> None:
            runtime.recorder.device.device = framework.device()
            runtime.threads.runs_autograd = framework.runs_autograd
            self.add_facts(framework.facts)

        runtime.has_framework, runtime.never_wakes = True, framework.is_loader_worker
        runtime.is_device_error = framework.is_device_error
        observing.respect(framework)
        equip()
        self.after_fork(equip)
        return runtime.patches

    @property
    def identity(self) -> Identity:
        return self._runtime.recorder.identity

    @property
    def is_loader_worker(self) -> bool:
        return self._runtime.never_wakes()

    @property
    def device_index(self) -> int | None:
        """The accelerator that the job's tensors are on, once one is known."""
        return self._runtime.recorder.device.index

    def begin_joining(self, rank: int, world_size: int) -> None:
        own = self.identity
        self._runtime.recorder.identity = own._replace(
            rank=rank, world_size=world_size, joining=not own.agreed
        )

    def joined(self, rank: int, world_size: int, store: Callable[[], Store]) -> None:
        """Raises what the store does, with the rank known and the attempt id still its own."""
        own = self.identity._replace(rank=rank, world_size=world_size, joining=False)
        tell_children(is_rank=world_size > 1)
        try:
            if not own.agreed:
                own = agree(own, store())
        finally:
            self._runtime.recorder.identity = own

    def leave_note(self, note: Path) -> None:
        """For the launcher to read if this rank dies or freezes."""
        with contextlib.suppress(OSError, ValueError):
            speaker.leave(self._runtime.recorder, note)

    def become_loader_worker(self) -> Callable[[float], None] | None:
        """Returns what to call with the seconds that each batch took, where the rank can read them."""
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                chosen = self._runtime.options.settings
                publisher = loader_workers.Publisher(chosen.stall_timeout, chosen.stack_sample_rate)
                return publisher.made_a_batch
        return None

    def announce(self) -> None:
        """The run id is final, so rank 0 can say where to look."""
        self._runtime.recorder.on_run_known()

    def left_world(self) -> None:
        recorder = self._runtime.recorder
        recorder.add(LeftWorld(recorder.clock.now(), places.of_caller()))
        tell_children(is_rank=False)

    def add_facts(self, facts: Attributes) -> None:
        """For the setup span."""
        self._runtime.recorder.add(Facts(dict(facts)))

    def add_run_notes(self, notes: Attributes) -> None:
        """For each traced step from now on, and the rank's exit."""
        self._runtime.recorder.add(RunNotes(dict(notes)))

    def observe(self, kind: str, entries: Iterable[Mapping[str, Any]]) -> None:
        """They take the place of all the earlier ones of that kind."""
        self._runtime.recorder.add(Observed(kind, [dict(entry) for entry in entries]))

    def after_each_step(self, callback: Callable[[int], object]) -> Callable[[], None]:
        """Call it on the training thread, with the next step's number. Returns the undoing."""
        callbacks, safe = self._runtime.after_step, guarded(callback)
        callbacks.append(safe)
        return lambda: callbacks.remove(safe)

    def listen_for_requests(self, take: Callable[[Request], object]) -> None:
        """`take` is called on a thread of ours, with each request to profile this rank."""
        requests.listen(self._runtime.recorder, take)

    @property
    def run_folder(self) -> Path:
        return files.run_folder(self.identity.run_id)

    def when_device_is_known(self, callback: Callable[[int], object]) -> Callable[[], None]:
        """Call it with the index of the accelerator that this rank uses. Returns the undoing."""
        callbacks, safe = self._runtime.on_device, guarded(callback)
        callbacks.append(safe)
        return lambda: callbacks.remove(safe)

    def add_crash_note(self, name: str, value: object) -> None:
        """For the span that runs out of memory, if one does."""
        self._runtime.recorder.crash_notes[name] = value

    def add_wait_counters(
        self, read: Callable[[], Iterable[tuple[str, int, float, int]] | None]
    ) -> Callable[[], None]:
        """`read` gives each one's name, calls, seconds and active waits. Returns the undoing."""

        def source() -> list[wait_counters.Reading]:
            return [wait_counters.Reading(*each) for each in read() or ()]

        wait_counters.sources.append(source)
        return lambda: wait_counters.sources.remove(source)

    def flush(self, timeout: float) -> None:
        self._runtime.flush(timeout)

    def after_fork(self, callback: Callable[[], object]) -> None:
        self._runtime.after_fork.append(callback)

    def before_exit(self, callback: Callable[[], object]) -> None:
        self._runtime.before_exit.append(callback)

    # In a launcher

    def speak_for(self, note: Path, exit_code: int, stop: tuple[str, float] | None = None) -> None:
        """`stop` is who told the rank to end, and when."""
        with contextlib.suppress(OSError, ValueError):  # it died before it joined
            self._runtime.speaker.ended(note, exit_code, speaker.Stop(*stop) if stop else None)

    def look_after(self, note: Path) -> None:
        """Report a stall for the rank if its own watchdog can't run."""
        with contextlib.suppress(OSError, ValueError):
            self._runtime.speaker.look_at(note)

    @property
    def inherited_keywords(self) -> dict[str, Any] | None:
        """Those of `instrument()`, if that is how this process was started."""
        return self._runtime.options.inherited
