"""Puts a wrapper in a callable's place so that introspection still finds what it found before.

`functools.wraps` is not enough. Programs test for a feature with `f.__code__.co_varnames` or
`inspect.getfullargspec`, and both see a wrapper's `*args, **kwargs`. So between the caller and the
wrapper stands a forwarder: one line of generated code, with the original's own parameters.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from torch_otel.model.limits import WRAPPERS_MARK

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_FORWARDERS_FILE = f"<{os.path.join(os.path.dirname(__file__), 'forwarder')}{WRAPPERS_MARK}>"
_CALLEE = "torch_otel_wrapper"

on_forwarder: Callable[[Function], object] = id
"""Called with each new forwarder, so that a compiler can be told to leave it alone."""


def hidden_from_warnings(function: F) -> F:
    """`warnings.warn(stacklevel=2)` would name our wrapper, where it should name the user's line.

    Python's only way to pass over a frame, in `warnings` and `logging` alike, is the one for its
    import machinery: a file name with both of those words. Tracebacks still find the source.
    """
    function.__code__ = _hidden(function.__code__)
    return function


def stand_in(original: Any, wrapper: Function) -> Any:
    """A callable that looks like `original`, and calls `wrapper`."""
    if type(original) is not FunctionType:
        return _proxy(original, wrapper)
    code = _forwarder(original.__code__, _CALLEE, (_CALLEE,))
    forwarder = _copy(original, code, globals(), (CellType(wrapper),))
    vars(forwarder).setdefault("__wrapped__", original)  # where `inspect.getsource` looks
    on_forwarder(forwarder)
    return forwarder


def class_method(original: Any, wrapper: Function) -> Any:
    """As `stand_in`, for a class method. `wrapper` gets the class first."""
    if type(original) is MethodType:
        return classmethod(stand_in(original.__func__, wrapper))

    class BuiltinClassMethod:
        def __get__(self, instance: object, owner: type) -> Any:
            return _proxy(original, functools.partial(wrapper, owner))

    return BuiltinClassMethod()


def divert(function: FunctionType, make: Callable[[Function], Function]) -> Callable[[], None]:
    """Sends a function's calls to `make(original)`, and returns the undoing.

    It stays the same object, because a module's function has aliases that we can't find, and pickle
    and TorchScript know it by its identity.
    """
    code, namespace = function.__code__, function.__globals__
    original = _copy(function, code, namespace, function.__closure__)
    name = f"__torch_otel_{id(function):x}_{id(code):x}__"
    namespace[name] = make(original)
    forwarder = function.__code__ = _forwarder(code, name, code.co_freevars)
    vars(function).setdefault("__wrapped__", original)
    on_forwarder(function)

    def undo() -> None:
        namespace[name] = original  # not deleted, since another thread may be in the forwarder
        if function.__code__ is forwarder:
            function.__code__ = code
            if vars(function).get("__wrapped__") is original:
                del vars(function)["__wrapped__"]

    return undo


def _copy(
    function: FunctionType,
    code: CodeType,
    namespace: dict[str, Any],
    closure: tuple[CellType, ...] | None,
) -> FunctionType:
    copy = FunctionType(code, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    copy.__dict__ = dict(vars(function))
    return copy


def _forwarder(code: CodeType, callee: str, free: tuple[str, ...]) -> CodeType:
    """Code of the same kind and parameters as `code`, which passes them all to `callee`."""
    flags, names = code.co_flags, iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    more = [f"*{next(names)}"] if flags & inspect.CO_VARARGS else []
    more_keywords = [f"**{next(names)}"] if flags & inspect.CO_VARKEYWORDS else []
    arguments = [*positional, *more, *(f"{name}={name}" for name in keywords), *more_keywords]
    if code.co_posonlyargcount:
        positional.insert(code.co_posonlyargcount, "/")
    parameters = [*positional, *(more or ["*"] * bool(keywords)), *keywords, *more_keywords]
    if flags & inspect.CO_ASYNC_GENERATOR:
        raise TypeError(f"{code.co_name} is an async generator, which can't be observed")
    awaits, yields = flags & inspect.CO_COROUTINE, flags & inspect.CO_GENERATOR
    source = f"""
def enclosing({", ".join(free)}):
    {"async " if awaits else ""}def forwarder({", ".join(parameters)}):
        {f"nonlocal {', '.join(free)}" if free else ""}
        return ({"await" if awaits else "yield from" if yields else ""} {callee}({", ".join(arguments)}))
    return forwarder
"""
    namespace: dict[str, Any] = {}
    exec(compile(source, _FORWARDERS_FILE, "exec", dont_inherit=True), namespace)
    made: CodeType = namespace["enclosing"](*free).__code__
    named = {
        name: getattr(code, name) for name in ("co_name", "co_qualname") if hasattr(code, name)
    }
    return made.replace(**named)


def _proxy(original: Any, wrapper: Function) -> Any:
    """For a callable that has no Python code, such as one of pybind11's."""

    class Proxy:
        __slots__ = ("__weakref__",)
        __call__ = staticmethod(wrapper)

        def __getattribute__(self, name: str) -> Any:
            return getattr(original, name)  # `__class__` too, which is what `inspect` asks

        def __repr__(self) -> str:
            return repr(original)

        def __eq__(self, other: object) -> bool:
            return other is self or bool(original == other)

        def __hash__(self) -> int:
            return hash(original)

    class BindingProxy(Proxy):
        def __get__(self, instance: object, owner: type | None = None) -> Any:
            return self if instance is None else MethodType(self, instance)

    return BindingProxy() if hasattr(type(original), "__get__") else Proxy()


@functools.cache
def _hidden(code: CodeType) -> CodeType:
    return code.replace(co_filename=code.co_filename + WRAPPERS_MARK)
