"""The public functions. All but `instrument` do nothing in a process that isn't instrumented."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch_otel.capture import patches
from torch_otel.capture.guard import guarded, warn_once
from torch_otel.lifecycle import session
from torch_otel.model import settings

if TYPE_CHECKING:
    from torch_otel.capture.steps import OpenStep, Steps

ENTRY_POINTS = (
    "pytorch_c10d",
    "pytorch_ddp",
    "pytorch_loop",
    "pytorch_wait_counters",
    "torchrec",
    "torchtnt",
)


def instrument(
    *,
    trace_first: int | None = None,
    trace_every: int | None = None,
    trace_ranks: int | None = None,
    stall_timeout: float | None = None,
    device_timing_every: int | None = None,
    run_id: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    output_limit: float | None = None,
    tap: str | None = None,
) -> None:
    """Instrument everything installed, with the providers that are set or else an SDK of our own.

    Each keyword outranks its `OTEL_PYTHON_TORCH_*` variable. A second call changes nothing.
    """
    keywords = {name: value for name, value in locals().items() if value is not None}
    if started := start(keywords):
        from torch_otel.export import sdk

        sdk.set_up(started.settings)


def start(keywords: dict[str, Any]) -> session.Session | None:
    """`instrument`, leaving the SDK until there is something to export."""
    wanted, running = settings.load(keywords), session.current
    if running is not None:
        if any(getattr(wanted, name) != getattr(running.settings, name) for name in keywords):
            warn_once("already instrumented, so these keywords of instrument() have no effect")
        keywords = {}
    attach(keywords)
    if session.current is None or running is not None:
        return None
    session.current.sets_up_sdk, session.current.inherited = True, keywords
    return session.current


def uninstrument() -> None:
    """Export what is finished and undo every patch."""
    active = [each for each in instrumentors().values() if each.is_instrumented_by_opentelemetry]
    session.finish_if_last(set(active))
    for instrumentor in reversed(active):
        instrumentor.uninstrument()


def attach(options: dict[str, Any]) -> None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        patches.note_script(frame.f_globals)
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").lower().split(",")
    for name, instrumentor in instrumentors().items():
        wanted = {name, "*"}.isdisjoint(map(str.strip, disabled))
        if wanted and not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument(skip_dep_check=True, **options)


def flush(timeout: float = 10.0) -> bool:
    """Export all that is finished. False if that took longer than `timeout` seconds."""
    runtime = session.current.started if session.current else None
    return runtime is None or bool(guarded(runtime.flush)(timeout))


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Mark one step. From the first use on, steps are no longer detected."""
    opened = _open_step()
    try:
        yield
    except BaseException as error:
        _close_step(opened, error)
        raise
    _close_step(opened, None)


def add_items(**items: float) -> None:
    """Say what this step processed, as in `tokens=4096`. `samples=` replaces the inferred count."""
    counts: dict[str, float] = {}
    for unit, count in items.items():
        if not isinstance(count, numbers.Real):
            # Reading a tensor here would make every step wait for the device.
            raise TypeError(
                f"add_items({unit}=...) needs a Python number, not {type(count).__name__}"
            )
        if not 0 <= count < float("inf"):
            raise ValueError(f"add_items({unit}=...) needs a count of 0 or more, not {count!r}")
        counts[unit] = int(count) if isinstance(count, numbers.Integral) else float(count)
    _add_items(counts)


def set_step(number: int) -> None:
    """Give the job's own number for the step under way, or else the next. Later steps count on."""
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"set_step needs a whole number, not {number!r}")
    if not 0 <= number < 2**62:
        raise ValueError(f"set_step needs a number from 0 to 2**62, not {number}")
    if steps := _steps():
        steps.set_global(int(number))


def instrumentors() -> dict[str, Any]:
    from importlib.metadata import entry_points

    found = {point.name: point for point in entry_points(group="opentelemetry_instrumentor")}
    return {name: found[name].load()() for name in ENTRY_POINTS if name in found}


@guarded
def _steps() -> Steps | None:
    return session.current.runtime.recorder.steps if session.current else None


@guarded
def _open_step() -> OpenStep | None:
    steps = _steps()
    return steps.declare(explicit=True) if steps else None


@guarded
def _close_step(opened: OpenStep | None, error: BaseException | None) -> None:
    if opened is None or (steps := _steps()) is None:
        return
    if isinstance(error, StopIteration):
        steps.cancel_declared(opened)
    else:
        steps.end_declared(opened, None if isinstance(error, SystemExit | GeneratorExit) else error)


@guarded
def _add_items(counts: dict[str, float]) -> None:
    if steps := _steps():
        steps.add_items(counts)
