"""The registry of everything we change in other packages, so that all of it can be undone."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from torch_otel.capture.guard import guarded, report_fault, warn_once

Function = Callable[..., Any]
_ABSENT = object()
_scripts: list[dict[str, Any]] = []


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

        wrapt.register_post_import_hook(hook, module)

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a function or method with `make(original)`."""
        label = f"{getattr(owner, '__name__', type(owner).__name__).rpartition('.')[2]}.{name}"
        original = getattr(owner, name, None)
        if original is None:
            self.lacks(label)
            return
        wrapper = functools.wraps(original)(make(original))
        if isinstance(owner, ModuleType):
            # `from torch.distributed import new_group` may run before us, or before the undo.
            _rebind(name, original, wrapper)
            home = sys.modules.get(original.__module__)
            if home is not owner and getattr(home, name, None) is wrapper:
                # Pickle finds a function in its module, and must find both the old and the new.
                setattr(home, name, original)
                wrapper.__module__ = owner.__name__
            self.on_undo(lambda: _rebind(name, wrapper, original))
        else:
            self.replace(owner, name, wrapper)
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


def _rebind(name: str, old: object, new: object) -> None:
    # Not getattr or vars: a lazy module would answer them by importing.
    namespaces = [
        ModuleType.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if issubclass(type(module), ModuleType)
    ]
    for namespace in (*namespaces, *_scripts):
        if namespace.get(name) is old:
            namespace[name] = new


def note_script(namespace: dict[str, Any]) -> None:
    """In a spawned process, a script's functions have globals that belong to no module."""
    if namespace.get("__name__") == "__mp_main__":
        _scripts[:] = [namespace]
