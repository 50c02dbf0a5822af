"""The public functions. All but `instrument` do nothing in a process that isn't instrumented."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch_otel.capture import stored
from torch_otel.capture.guard import guarded
from torch_otel.lifecycle import session, starting
from torch_otel.model.public import public

if TYPE_CHECKING:
    from torch_otel.capture.hooks.loop import DeclaredStep


@public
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
    stack_sample_rate: float | None = None,
    peak_flops: float | None = None,
    progress_every: float | None = None,
    export_text: str | None = None,
    checks: str | None = None,
    profile_steps: str | None = None,
    serve_url: str | None = None,
) -> None:
    """Instrument everything installed, with the providers that are set or else an SDK of our own.

    Each keyword outranks its `OTEL_PYTHON_TORCH_*` variable. A second call changes nothing.
    """
    keywords = {name: value for name, value in locals().items() if value is not None}
    if started := starting.start(keywords):
        from torch_otel.export import sdk

        sdk.set_up(started.options.settings)


@public
def uninstrument() -> None:
    """Export what is finished and undo every patch."""
    starting.stop()


@public
def flush(timeout: float = 10.0) -> bool:
    """Export all that is finished. False if that took longer than `timeout` seconds."""
    runtime = session.current.started if session.current else None
    return runtime is None or bool(guarded(runtime.flush)(timeout))


@public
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


@public
def add_items(**items: float) -> None:
    """Say what this step processed, as in `tokens=4096`. `flops=` gives utilization.

    `samples=` and `tokens=` replace the inferred counts.
    """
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


@public
def set_step(number: int) -> None:
    """Give the job's own number for the step under way, or else the next. Later steps count on."""
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"set_step needs a whole number, not {number!r}")
    if not 0 <= number < 2**62:
        raise ValueError(f"set_step needs a number from 0 to 2**62, not {number}")
    _set_step(int(number))


@guarded
def _set_step(number: int) -> None:
    if session.current:
        session.current.runtime.loop.set_global_step(number)


@guarded
def _open_step() -> DeclaredStep | None:
    return session.current.runtime.loop.declare_step(explicit=True) if session.current else None


@guarded
def _close_step(opened: DeclaredStep | None, error: BaseException | None) -> None:
    if opened is None:
        return
    if stored.is_a(error, StopIteration):
        opened.cancel()
    else:
        opened.end(None if stored.is_a(error, SystemExit, GeneratorExit) else error)


@guarded
def _add_items(counts: dict[str, float]) -> None:
    if session.current:
        session.current.runtime.loop.add_items(counts)
