"""What a process does so that `torch-otel run` makes no difference to the job."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from torch_otel.export.sdk import SystemIds
from torch_otel.model import settings
from torch_otel.process import sdk_internals

_MOST_MADE = 1024


class _Tracer(trace.ProxyTracer):
    """It looks for its provider at each span, so a decorator that is made early follows the job's too."""

    _made: tuple[Any, Any] = (None, None)

    @property
    def _tracer(self) -> trace.Tracer:
        provider = trace.get_tracer_provider()
        provider = provider.ours if isinstance(provider, _TracerProvider) else provider
        if provider is not self._made[0]:
            scope = self._instrumenting_module_name, self._instrumenting_library_version
            more = self._schema_url, self._attributes
            self._made = provider, sdk_internals.get_tracer(provider, *scope, *more)
        tracer: trace.Tracer = self._made[1]
        return tracer

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": (None, None)}  # the SDK's hold locks


class _TracerProvider(trace.ProxyTracerProvider):
    """Code that sets a provider only where none is set takes this for none."""

    def __init__(self, ours: trace.TracerProvider) -> None:
        self.ours = ours
        if type(getattr(ours, "id_generator", None)) is RandomIdGenerator:
            ours.id_generator = SystemIds()  # type: ignore[attr-defined]

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        return _Tracer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("ours"), name)


class _Metering:
    """A meter provider, a meter or an instrument. All can later be moved to another provider."""

    def __init__(self, make: Callable[[Any], Any], parent: Any) -> None:
        self._make, self._real = make, make(parent)
        self._made: list[_Metering] = []

    def __getattr__(self, name: str) -> Any:
        if name != "get_meter" and not name.startswith("create_"):
            return getattr(vars(self).get("_real"), name)

        def make(*args: Any, **kwargs: Any) -> _Metering:
            made = _Metering(lambda parent: getattr(parent, name)(*args, **kwargs), self._real)
            if len(self._made) < _MOST_MADE:
                self._made.append(made)
            return made

        return make

    def __deepcopy__(self, memo: object) -> _Metering:
        return self

    def move_to(self, parent: Any) -> None:
        self._real = self._make(parent)
        for made in self._made:
            made.move_to(self._real)


@functools.cache
def prepare() -> tuple[Any, Any]:
    """Returns the tracer and meter providers that the launcher made, which are ours from now on.

    The job's own telemetry goes to them too, until it sets providers of its own.
    """
    _report_signals()
    lend = sdk_internals.lend_global_provider
    return (
        lend("traces", _TracerProvider, lambda lent, theirs: None),
        lend("metrics", lambda ours: _Metering(lambda same: same, ours), _Metering.move_to),
    )


def _report_signals() -> None:
    """Python writes the number of each signal that the job handles to this file. It is no handler."""
    runner, _, path = os.environ.get(settings.RUNNER_SIGNALS, "").partition(" ")
    if runner != str(os.getppid()):
        return
    with contextlib.suppress(OSError, ValueError):  # off the main thread
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)

        def keep_children_out() -> None:
            if (theirs := signal.set_wakeup_fd(-1)) != descriptor:
                signal.set_wakeup_fd(theirs)

        os.register_at_fork(after_in_child=keep_children_out)
