"""Runs a hook around a call without changing the call, its warnings or how it compiles.

The wrappers are plain functions, which Dynamo traces through. A wrapt proxy would break the graph.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from types import FunctionType
from typing import Any
from weakref import WeakSet

from torch_otel.capture.guard import guarded, part_name
from torch_otel.capture.patching import lookalikes
from torch_otel.capture.patching.framework import Framework
from torch_otel.capture.patching.lookalikes import Function, hidden_from_warnings
from torch_otel.capture.patching.patches import Patches


class Call:
    """A call as a hook sees it: the arguments before its `yield`, and the outcome after.

    It belongs to the calling thread, and must not be kept, since it holds the job's tensors.
    """

    __slots__ = ("_names", "args", "error", "keywords", "result")

    def __init__(
        self, args: tuple[Any, ...], keywords: dict[str, Any], names: tuple[str, ...] = ()
    ) -> None:
        self.args, self.keywords, self._names = args, keywords, names
        self.result: Any = None
        self.error: BaseException | None = None

    @property
    def kwargs(self) -> dict[str, Any]:
        """Every argument that has a name, however the caller gave it."""
        return {**dict(zip(self._names, self.args, strict=False)), **self.keywords}

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.keywords.get(name, default)

    def replace(self, position: int, name: str, value: object) -> None:
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.keywords = {**self.keywords, name: value}


Hook = Callable[[Call], Iterator[None] | None]
"""A plain function runs before the call. A generator runs the call at its one `yield`."""


_is_compiling: Callable[[], bool] = bool
_without_overrides: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def respect(framework: Framework) -> None:
    """Keep hooks out of the framework's compiler, and the job's overrides out of hooks."""
    global _is_compiling, _without_overrides
    _is_compiling, _without_overrides = framework.is_compiling, framework.without_overrides
    skip = framework.skip_frame
    lookalikes.on_forwarder = lambda forwarder: skip(forwarder, False)
    # All wrappers share one code object, and so do all guards.
    skip(observed(Patches(), len, lambda call: None), False)
    skip(guarded(respect), True)


def observed(patches: Patches, original: Function, hook: Hook) -> Function:
    """`original`, with `hook` around it. The hook's `finally` blocks run whatever happens."""
    code = original.__code__ if type(original) is FunctionType else None
    names = code.co_varnames[: code.co_argcount] if code else ()

    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Iterator[None]] | None:
        call = Call(args, kwargs, names)
        with _without_overrides():
            rest = hook(call)
            return (call, rest) if rest is not None and next(rest, True) is None else None

    def after(rest: Iterator[None]) -> bool:
        with _without_overrides():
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
            call.result = original(*call.args, **call.keywords)
        except BaseException as error:
            call.error = error
            raise
        finally:
            if not end(rest):  # it is switched off, has a fault, or yielded again
                close(rest)
            call.error = None  # or the exception and its frames would form a cycle
        return call.result

    return wrapper


def observe(patches: Patches, owner: Any, name: str, hook: Hook) -> None:
    patches.wrap(owner, name, lambda original: observed(patches, original, hook))


class _PicklesUnwrapped(functools.partial[Any]):
    """Ray sends a class of the job's script by value, and must find none of our state in it."""

    original: Function

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)


def observe_subclasses(patches: Patches, base: type, name: str, hook: Hook) -> None:
    """Observe a method in every subclass, now and to come. A `super()` call is part of its caller."""
    local = threading.local()
    observing: WeakSet[Function] = WeakSet()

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

    def wrap_method(original: Function) -> Function:
        wrapper = _PicklesUnwrapped(observed(patches, original, outermost))
        wrapper.original = original
        return wrapper

    @guarded
    def patch(cls: Any) -> None:
        # An `__init__` of our making would stop `dataclass` from adding its own.
        method = vars(cls).get(name) if name == "__init__" else getattr(cls, name, None)
        plain = type(method) is FunctionType and not getattr(method, "__isabstractmethod__", False)
        if plain and method not in observing:
            patches.wrap(cls, name, wrap_method)
            observing.add(getattr(cls, name))
        for subclass in cls.__subclasses__():
            patch(subclass)

    own = vars(base).get("__init_subclass__")

    @hidden_from_warnings
    def init_subclass(cls: type, /, *args: Any, **kwargs: Any) -> None:
        if own is None:
            super(base, cls).__init_subclass__(*args, **kwargs)  # type: ignore[arg-type]
        else:
            own.__get__(None, cls)(*args, **kwargs)
        if patches.active:
            patch(cls)

    patch(base)
    patches.replace(
        base, "__init_subclass__", lookalikes.class_method(base.__init_subclass__, init_subclass)
    )
