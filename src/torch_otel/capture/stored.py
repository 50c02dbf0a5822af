"""Reads what one of the job's objects has stored, without running any of its code.

Even `getattr` and `isinstance` can run it: a property, `__getattr__`, or a lazy proxy's `__class__`.
That code may draw random numbers, read files or add keys.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any


def is_a(instance: object, *kinds: type) -> bool:
    return issubclass(type(instance), kinds)


def field(instance: object, name: str, default: Any = None) -> Any:
    return fields(instance).get(name, default)


def fields(instance: object) -> Mapping[str, Any]:
    """Its `__dict__` and its slots."""
    kind: type = type(instance)
    dictionary, slots = _storage(kind)
    found = dictionary.__get__(instance) if dictionary else {}
    if slots or type(found) is not dict:  # as after `self.__dict__ = self`
        found = dict(dict.items(found)) if is_a(found, dict) else {}
    for slot in slots:
        with contextlib.suppress(AttributeError):  # it was never set
            found[slot.__name__] = slot.__get__(instance)
    return found


def parts(whole: Any) -> Iterable[object]:
    """A list's, tuple's or dict's own values, or else its fields."""
    for sequence in (list, tuple):
        if is_a(whole, sequence):
            return sequence.__iter__(whole)  # type: ignore[no-any-return,unused-ignore]
    return dict.values(whole) if is_a(whole, dict) else fields(whole).values()


@functools.lru_cache(maxsize=256)
def _storage(kind: type) -> tuple[Any, list[Any]]:
    """The interpreter's own descriptors for the two."""
    namespaces = [vars(each) for each in kind.__mro__]
    dictionaries = (each.get("__dict__") for each in namespaces)
    native = GetSetDescriptorType, MemberDescriptorType
    slots = [
        slot
        for each in reversed(namespaces)
        if "__slots__" in each
        for slot in each.values()
        if type(slot) is MemberDescriptorType
    ]
    return next((each for each in dictionaries if type(each) in native), None), slots
