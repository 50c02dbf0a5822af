"""Lets a `Report` that 0.1.0 pickled load. It named classes by paths that are gone.

What users can see of it becomes today's public classes. The rest is read and thrown away.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from types import ModuleType

_GONE = {
    "analysis": ("alignment", "budget", "graph", "layout", "places", "replay", "waiting"),
    "load": ("otlp", "run", "timelines", "traced_steps"),
    "rules": ("bottleneck", "finding"),
}


class Discarded(dict[object, object]):
    """Takes whatever a pickle gives it."""

    def __new__(cls, *arguments: object) -> Discarded:
        return super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    __hash__ = object.__hash__  # type: ignore[assignment]


def register() -> None:
    for package, modules in _GONE.items():
        for name in (package, *(f"{package}.{module}" for module in modules)):
            module = ModuleType(f"{__package__}.{name}")
            vars(module)["__getattr__"] = functools.partial(_stand_in, module.__name__)
            sys.modules.setdefault(module.__name__, module)


def _stand_in(module: str, name: str) -> object:
    if not name[:1].isupper():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    is_public = name in ("Bottleneck", "Budget", "Finding", "Place")
    return pkgutil.resolve_name(f"torch_otel:{name}") if is_public else Discarded
