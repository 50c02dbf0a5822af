"""All that an instrumentor sees of the core, besides the plain data in `torch_otel.model`.

The launcher loads this into every Python process, so it imports the rest only on first use.
"""

from __future__ import annotations

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch_otel.capture import guard, stored
from torch_otel.capture.guard import guarded, warn_once
from torch_otel.capture.patching import observing
from torch_otel.capture.patching.framework import Framework
from torch_otel.capture.patching.lookalikes import Function, hidden_from_warnings
from torch_otel.capture.patching.observing import Call, Hook
from torch_otel.capture.patching.patches import Patches
from torch_otel.capture.wait_counters import wait_counter
from torch_otel.lifecycle import session
from torch_otel.lifecycle.starting import attach, finish_child, start, stop

if TYPE_CHECKING:
    from types import FrameType

    from torch_otel.capture.hooks.captured import Graph
    from torch_otel.capture.hooks.communication import Communication
    from torch_otel.capture.hooks.graphs import Graphs
    from torch_otel.capture.hooks.loop import DeclaredStep, Loop
    from torch_otel.capture.hooks.operations import Operation
    from torch_otel.capture.hooks.sequences import Sequences
    from torch_otel.capture.steps.batches import LoaderPass
    from torch_otel.lifecycle.rank import Process
    from torch_otel.lifecycle.runtime import Runtime
    from torch_otel.model.names import Metric
    from torch_otel.model.records import Place
    from torch_otel.model.settings import Settings

__all__ = ["Call", "DataWait", "Hook", "Probe"]
# For the instrumentors in this package. These may change from release to release.
__all__ += [
    "DeclaredStep",
    "Framework",
    "Function",
    "Graph",
    "LoaderPass",
    "Operation",
    "Sequences",
    "attach",
    "count_dropped",
    "finish_child",
    "guarded",
    "hidden_from_warnings",
    "is_active",
    "start",
    "stop",
    "stored",
    "wait_counter",
    "warn_once",
]

_T = TypeVar("_T")


class DataWait:
    """What `Probe.data_wait` yields."""

    samples = 0
    """Set this to the size of the batch, if it is known."""


class _Part(Generic[_T]):
    """A part of the runtime. Hooks use these all the time, so a probe keeps each until a fork."""

    def __init__(self, find: Callable[[Runtime], _T]) -> None:
        self._find = find

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, probe: Probe | None, owner: type) -> _T:
        if probe is None:
            return self  # type: ignore[return-value]
        return probe.keep_part(self._name, self._find)


def _process(runtime: Runtime) -> Process:
    from torch_otel.lifecycle.rank import Process

    return Process(runtime)


class Probe:
    """One instrumentor's way to observe calls and to say what they are.

    Any of the job's threads may use it, and what it notes is put down to that thread. A fault in a
    hook never reaches the job. Everything that it patches is undone when the instrumentor stops.
    """

    def __init__(self, owner: object, options: Mapping[str, Any]) -> None:
        self.patches = Patches()
        self._owner, self._session = owner, session.join(owner, options)
        self._loader: LoaderPass | None = None

    def close(self) -> None:
        session.finish_if_last({self._owner})
        self.patches.undo()
        session.leave(self._owner)

    # Observing

    def when_imported(self, module: str, install: Callable[[Any], object]) -> None:
        """Call `install` with the module, now if it is loaded and otherwise once it is."""
        self.patches.when_imported(module, install)

    def observe(self, owner: Any, name: str, hook: Hook) -> None:
        """Run `hook` around a module's function or a class's method."""
        observing.observe(self.patches, owner, name, hook)

    def observe_subclasses(self, base: type, name: str, hook: Hook) -> None:
        """The same for a method in every subclass, now and to come."""
        observing.observe_subclasses(self.patches, base, name, hook)

    def observed(self, function: Function, hook: Hook) -> Function:
        """A function that runs `hook` around `function`, for one that has no home to patch."""
        return observing.observed(self.patches, function, hook)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self.patches.on_undo(undo)

    # Noting. Each block goes around a hook's `yield`, and takes its outcome from `call`.

    @contextlib.contextmanager
    def operation(
        self, call: Call, name: str, attributes: Mapping[str, Any] | None = None
    ) -> Iterator[Operation]:
        """Rare work that always gets a span, such as a constructor."""
        operation = self.begin_operation(name, attributes or {})
        try:
            yield operation
        finally:
            operation.finish(call.error)

    @contextlib.contextmanager
    def phase(self, call: Call, name: str) -> Iterator[None]:
        """A part of a step. One inside another is part of the outer one."""
        loop = self.loop
        phase = loop.enter(name)
        try:
            yield
        finally:
            if phase is not None:
                loop.leave(phase, call.error)

    @contextlib.contextmanager
    def step(self, call: Call, mode: str = "train") -> Iterator[None]:
        """One whole step. A call that raises `StopIteration` was none."""
        step = self.loop.declare_step(mode=mode)
        try:
            yield
        finally:
            if step is not None and stored.is_a(call.error, StopIteration):
                step.cancel()
            elif step is not None:
                step.end(call.error)

    @contextlib.contextmanager
    def data_wait(self, call: Call) -> Iterator[DataWait]:
        """A wait for the next batch. A call that raises `StopIteration` ends the epoch."""
        loop, wait = self.loop, DataWait()
        if loop.fetching:
            yield wait
            return
        if self._loader is None or self._loader.exhausted:
            self._loader = loop.new_loader_pass()
        loader, start = self._loader, loop.begin_fetch()
        try:
            yield wait
        finally:
            loop.end_fetch(loader, start, call.error, wait.samples)

    def gauge(
        self, name: str, value: float, attributes: Mapping[str, Any] | None = None, unit: str = ""
    ) -> None:
        """Set a metric, which keeps this value until the next."""
        from torch_otel.model.names import Metric

        self.measure(Metric(name, "gauge", unit, ""), value, attributes or {})

    # The instrumentors in this package need more. These may change from release to release.

    def begin_operation(self, name: str, attributes: Mapping[str, Any]) -> Operation:
        """For work that no one call spans. The caller must finish it."""
        from torch_otel.capture.hooks.operations import Operation

        runtime = self._session.runtime
        return Operation(runtime.recorder, runtime.threads.here(), name, dict(attributes))

    def call_site(self) -> dict[str, Any]:
        """Attributes that give the line of the user's code that this thread is at."""
        from torch_otel.capture.hooks.operations import call_site

        return call_site()

    def users_frame(self) -> FrameType | None:
        """The same as a frame, which must not be kept."""
        from torch_otel.capture.system import places

        return places.users_frame(sys._getframe(1))

    def users_place(self) -> Place | None:
        from torch_otel.capture.system import places

        return places.of_caller()

    def measure(
        self,
        metric: Metric,
        value: float,
        attributes: Mapping[str, Any],
        fresh_for: float = math.inf,
    ) -> None:
        from torch_otel.model.records import Measured

        if not isinstance(value, int | float):  # reading a tensor would wait for the device
            raise TypeError(f"{metric.name} needs a Python number, not {type(value).__name__}")
        record = Measured(metric, value + 0, dict(attributes), self.now() + fresh_for)
        self._session.runtime.recorder.add(record)

    def with_patches(self, patches: Patches) -> Probe:
        """The same probe, for patches that another owner undoes."""
        other = copy.copy(self)
        other.patches = patches
        for name, value in vars(Probe).items():
            if isinstance(value, _Part):
                vars(other).pop(name, None)
        return other

    def keep_part(self, name: str, find: Callable[[Runtime], _T]) -> _T:
        part = vars(self)[name] = find(self._session.runtime)
        self._session.forget_at_fork.append(lambda: vars(self).pop(name, None))
        return part

    def now(self) -> float:
        return self._session.options.clock.now()

    @property
    def settings(self) -> Settings:
        return self._session.options.settings

    loop: _Part[Loop] = _Part(lambda runtime: runtime.loop)
    communication: _Part[Communication] = _Part(lambda runtime: runtime.communication)
    graphs: _Part[Graphs] = _Part(lambda runtime: runtime.graphs)
    process: _Part[Process] = _Part(_process)


def is_active() -> bool:
    return session.current is not None


def count_dropped(kind: str) -> None:
    guard.dropped[kind] += 1
