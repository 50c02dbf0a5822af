"""Named timers that cost about a microsecond: `wait_counter`, and a place for torch's own."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeVar, cast

from torch_otel.capture import guard
from torch_otel.model.public import public

F = TypeVar("F", bound=Callable[..., Any])
MOST_NAMES = 64


class Reading(NamedTuple):
    """One counter's totals so far, with the time of the waits that are still under way."""

    name: str
    calls: int
    seconds: float
    active: int


class WaitCounter:
    """A context manager and decorator that any number of threads and tasks may share.

    It keeps nothing per wait: entering subtracts the time from a balance, and leaving adds it.
    """

    __slots__ = ("_lock", "name", "state")

    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self, active: int = 0) -> None:
        self._lock = threading.RLock()  # a signal handler may enter while its thread holds it
        self.state = (0, active, -active * perf_counter_ns())
        """Calls, active waits and the balance, as one value that is read without the lock."""

    def __enter__(self) -> None:
        if on_first_use:
            _announce()
        with self._lock:
            now = perf_counter_ns()
            calls, active, balance = self.state
            self.state = (calls + 1, active + 1, balance - now)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            now = perf_counter_ns()
            calls, active, balance = self.state
            if active:  # else it was entered before a fork
                self.state = (calls, active - 1, balance + now)

    def __call__(self, function: F) -> F:
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        if inspect.isasyncgenfunction(function):
            raise TypeError("wait_counter can't decorate an async generator; use `with` inside it")
        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(F, functools.wraps(function)(wrapper))

    def __reduce__(self) -> tuple[object, ...]:
        return wait_counter, (self.name,)

    def read(self) -> Reading:
        calls, active, balance = self.state
        return Reading(self.name, calls, (balance + active * perf_counter_ns()) / 1e9, active)


_counters: dict[str, WaitCounter] = {}
on_first_use: list[Callable[[], object]] = []
sources: list[Callable[[], list[Reading] | None]] = []
"""Counters kept elsewhere, read only at collection."""


@public
def wait_counter(name: str) -> WaitCounter:
    """Count the calls, total time and currently active waits of a block or function."""
    try:
        return _counters[name]
    except (KeyError, TypeError):
        if not isinstance(name, str) or not name:
            raise TypeError(
                f'wait_counter needs a name, as in wait_counter("io"), not {name!r}'
            ) from None
    if len(_counters) >= MOST_NAMES:
        guard.dropped["wait_counter_names"] += 1
        name = "other"
    return _counters.setdefault(name, WaitCounter(name))


def read_own() -> list[Reading]:
    return [r for counter in list(_counters.values()) if (r := counter.read()).calls or r.active]


def read_all() -> Iterator[Reading]:
    yield from read_own()
    for source in list(sources):
        yield from source() or ()


def reset(*, after_fork: bool) -> None:
    for counter in list(_counters.values()):
        counter.reset(0 if after_fork else counter.state[1])


def _announce() -> None:
    callbacks, on_first_use[:] = list(on_first_use), []
    for callback in callbacks:
        callback()
