"""Runs a hook around a call without changing the call, its warnings or how it compiles.

The wrappers are plain functions, which Dynamo traces through. A wrapt proxy would break the graph.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from torch_otel.capture.guard import guarded, part_name
from torch_otel.capture.patches import Function, Patches

F = TypeVar("F", bound=Function)
_HIDDEN = " (hidden from warnings, as importlib._bootstrap is)"


class Call:
    """A call as a hook sees it: the arguments before its `yield`, and the outcome after.

    It belongs to the calling thread, and must not be kept, since it holds the job's tensors.
    """

    __slots__ = ("args", "error", "kwargs", "result")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.result: Any = None
        self.error: BaseException | None = None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def replace(self, position: int, name: str, value: object) -> None:
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}


Hook = Callable[[Call], Iterator[None] | None]
"""A plain function runs before the call. A generator runs the call at its one `yield`."""


def _is_compiling() -> bool:
    return False


def respect_compiler(
    is_compiling: Callable[[], bool], skip: Callable[[Function, bool], object]
) -> None:
    """Keep hooks out of a compiler. `skip` exempts a function's code, and optionally its callees."""
    global _is_compiling
    _is_compiling = is_compiling
    # All wrappers share one code object, and so do all guards.
    skip(observed(Patches(), len, lambda call: None), False)
    skip(guarded(respect_compiler), True)


def hidden_from_warnings(function: F) -> F:
    """`warnings.warn(stacklevel=2)` would name our wrapper, where it should name the user's line.

    Python's only way to pass over a frame, in `warnings` and `logging` alike, is the one for its
    import machinery: a file name with both of those words. Tracebacks still find the source.
    """
    function.__code__ = _hidden(function.__code__)
    return function


@functools.cache
def _hidden(code: Any) -> Any:
    return code.replace(co_filename=code.co_filename + _HIDDEN)


def observed(patches: Patches, original: Function, hook: Hook) -> Function:
    """`original`, with `hook` around it. The hook's `finally` blocks run whatever happens."""

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Iterator[None]] | None:
        call = Call(args, kwargs)
        rest = hook(call)
        return (call, rest) if rest is not None and next(rest, True) is None else None

    def after(rest: Iterator[None]) -> bool:
        return next(rest, True) is True

    def clean_up(rest: Iterator[None]) -> None:
        if isinstance(rest, Generator):
            rest.close()

    part = part_name(hook)
    begin, end = guarded(before, f"{part}.before"), guarded(after, f"{part}.after")
    close = guarded(clean_up, f"{part}.clean_up")

    @hidden_from_warnings
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        state = None if _is_compiling() or not patches.active else begin(args, kwargs)
        if state is None:
            return original(*args, **kwargs)
        call, rest = state
        try:
            call.result = original(*call.args, **call.kwargs)
        except BaseException as error:
            call.error = error
            raise
        finally:
            if not end(rest):  # it is switched off, has a fault, or yielded again
                close(rest)
            call.error = None  # or the exception and its frames would form a cycle
        return call.result

    wrapper.observed_by = patches  # type: ignore[attr-defined]
    return wrapper


def observe(patches: Patches, owner: Any, name: str, hook: Hook) -> None:
    patches.wrap(owner, name, lambda original: observed(patches, original, hook))


def observe_subclasses(patches: Patches, base: type, name: str, hook: Hook) -> None:
    """Observe a method in every subclass, now and to come. A `super()` call is part of its caller."""
    local = threading.local()

    @functools.wraps(hook)
    def outermost(call: Call) -> Iterator[None]:
        if getattr(local, "inside", False):
            return
        local.inside = True
        try:
            ran = False
            for _ in hook(call) or ():
                ran = True
                yield
            if not ran:
                yield
        finally:
            local.inside = False

    @guarded
    def patch(cls: Any) -> None:
        # An `__init__` of our making would stop `dataclass` from adding its own.
        method = vars(cls).get(name) if name == "__init__" else getattr(cls, name, None)
        plain = isinstance(method, type(patch)) and not getattr(
            method, "__isabstractmethod__", False
        )
        if plain and getattr(method, "observed_by", None) is not patches:
            observe(patches, cls, name, outermost)
        for subclass in cls.__subclasses__():
            patch(subclass)

    inherited = vars(base).get("__init_subclass__")

    @hidden_from_warnings
    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        if inherited is None:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        else:
            inherited.__get__(None, cls)(**kwargs)
        if patches.active:
            patch(cls)

    patch(base)
    patches.replace(base, "__init_subclass__", classmethod(init_subclass))
