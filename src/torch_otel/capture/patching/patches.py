"""The registry of everything we change in other packages, so that all of it can be undone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch_otel.capture.guard import guarded, report_fault, warn_once
from torch_otel.capture.patching import imports, lookalikes
from torch_otel.capture.patching.lookalikes import Function

_ABSENT = object()
_METHOD_KINDS = ("staticmethod", "classmethod", "instancemethod")
"""They hold a function and say how it binds. The last is pybind11's, and has no public name."""


class Patches:
    """One instrumentor's changes. They are made on whichever thread imports the library.

    After `undo`, a wrapper that someone still holds must pass calls straight through.
    """

    def __init__(self) -> None:
        self.active = True
        self.applied: list[str] = []
        self.missing: list[str] = []
        self._undo: list[Callable[[], object]] = []

    def when_imported(self, module: str, install: Callable[[Any], object]) -> None:
        """Call `install` with the module, now if it is loaded and otherwise once it is."""

        def hook(loaded: ModuleType) -> None:
            if self.active:  # wrapt can't take a hook back
                try:
                    install(loaded)
                except Exception:
                    report_fault(f"install.{module}")

        imports.after_import(module, hook)

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Send the calls of a function or method to `make(original)`. It looks as it did."""
        label = f"{getattr(owner, '__name__', type(owner).__name__).rpartition('.')[2]}.{name}"
        original = getattr(owner, name, None)
        if original is None:
            self.lacks(label)
            return

        def stand_in(function: Function) -> Any:
            return lookalikes.stand_in(function, make(function))

        if isinstance(owner, type):
            stored = inspect.getattr_static(owner, name)
            is_held = type(stored).__name__ in _METHOD_KINDS
            wrapped = type(stored)(stand_in(stored.__func__)) if is_held else stand_in(stored)
            if name not in vars(owner) and type(wrapped) is FunctionType:
                # Pickle finds a function by these two, and would find the one that it inherits.
                wrapped.__module__ = owner.__module__
                wrapped.__qualname__ = f"{owner.__qualname__}.{name}"
            self.replace(owner, name, wrapped)
        elif type(original) is MethodType:
            self.replace(owner, name, MethodType(stand_in(original.__func__), original.__self__))
        elif type(original) is FunctionType:
            self.on_undo(lookalikes.divert(original, make))
        else:
            self.replace(owner, name, stand_in(original))
        self.applied.append(label)

    def replace(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has patched over us; our wrapper stays, and does nothing
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(restore)

    def lacks(self, label: str) -> None:
        self.missing.append(label)
        warn_once(f"this version has no {label}, so what we read there is left out")

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            _run(self._undo.pop())


@guarded
def _run(undo: Callable[[], object]) -> None:
    undo()
