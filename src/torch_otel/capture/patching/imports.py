"""Calls back once a module has been imported to its end, whatever the order of imports."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        _after_running(spec, lambda: name in sys.modules and callback(sys.modules[name]))
    else:
        wrapt.register_post_import_hook(callback, name)


def _after_running(spec: Any, callback: Callable[[], object]) -> None:
    """For a module that is half run, as `accelerate` is while it imports torch.

    No import hook can see such a module end. All that the import system does then is to clear a
    flag on its spec (Python 3.10 to 3.15), so until then the spec has a class that watches for that.
    """
    kind: Any = type(spec)

    def set_attribute(self: Any, name: str, value: object) -> None:
        if name == "_initializing" and not value:
            object.__setattr__(self, "__class__", kind)
            setattr(self, name, value)  # any earlier watcher goes first
            callback()
        else:
            kind.__setattr__(self, name, value)

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})
