"""Runs a hook around a call without changing it, and keeps our code out of `torch.compile`.

The wrappers are plain functions, which Dynamo traces through. A wrapt proxy would break the graph.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling

from torch_otel.capture.guard import guarded, part_name
from torch_otel.capture.patches import Function, Patches
from torch_otel.capture.recorder import Recorder
from torch_otel.model.records import Attributes, Operation

F = TypeVar("F", bound=Function)


class Call:
    """A call as a hook sees it: the arguments before its `yield`, and the outcome after."""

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


def skip_frame(function: F, *, and_callees: bool = False) -> F:
    """Dynamo must not compile this function when it runs under a compiled one. torch 2.8 to 2.16."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if and_callees else action.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


skip_frame(guarded(skip_frame), and_callees=True)  # all guards share one code object


def observed(patches: Patches, original: Function, hook: Hook) -> Function:
    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Iterator[None]] | None:
        call = Call(args, kwargs)
        rest = hook(call)
        return (call, rest) if rest is not None and next(rest, True) is None else None

    def after(call: Call, rest: Iterator[None]) -> None:
        try:
            next(rest, None)
        finally:
            call.error = None  # or the exception and its frames would form a cycle

    part = part_name(hook)
    begin, end = guarded(before, f"{part}.before"), guarded(after, f"{part}.after")

    @skip_frame
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        state = None if is_dynamo_compiling() or not patches.active else begin(args, kwargs)
        if state is None:
            return original(*args, **kwargs)
        call, rest = state
        try:
            call.result = original(*call.args, **call.kwargs)
        except BaseException as error:
            call.error = error
            end(call, rest)
            raise
        end(call, rest)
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
        rest = hook(call)
        if rest is not None:
            next(rest, None)
        local.inside = True
        yield
        local.inside = False
        if rest is not None:
            next(rest, None)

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

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        if inherited is None:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        else:
            inherited.__get__(None, cls)(**kwargs)
        if patches.active:
            patch(cls)

    patch(base)
    patches.replace(base, "__init_subclass__", classmethod(init_subclass))


def operation(
    recorder: Recorder,
    call: Call,
    name: str,
    attributes: Attributes | None = None,
    describe: Callable[[Operation], object] | None = None,
) -> Iterator[None]:
    """A hook's body that gives the call a span. `describe` adds to it once the call is over."""
    record = recorder.begin(name, attributes)
    yield
    try:
        if describe is not None:
            describe(record)
    finally:
        recorder.finish(record, call.error)
