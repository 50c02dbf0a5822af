import asyncio
import importlib
import inspect
import math
import sys
import types

import pytest

from tests.support.looks import looks
from torch_otel.capture import stored
from torch_otel.capture.patching import observing
from torch_otel.capture.patching.patches import Patches

LIBRARY = """
from math import sqrt
def plain(a, /, b, c=3, *more, d, e: int = 5, **others):
    "Its docstring."
    return a, b, c, more, d, e, others
def closing():
    kept = 7
    def closure(a): return a + kept
    return closure
closure = closing()
def generator(a): return (yield a)
async def coroutine(a): return a
class Base:
    def inherited(self, a=1): return a
class Kind(Base):
    def method(self, a, *, b=2): return super().inherited(a) + b
    @staticmethod
    def static(a): return a
    @classmethod
    def of(cls, a): return cls.__name__, a
instance = Kind()
"""
CALLS = {
    "plain": lambda f: f(1, 2, 3, 4, d=5, z=6),
    "closure": lambda f: f(a=1),
    "generator": lambda f: list(f(1)),
    "coroutine": lambda f: asyncio.run(f(1)),
    "sqrt": lambda f: f(4),
    "Kind.method": lambda f: f(sys.modules["library"].instance, 1),
    "Kind.inherited": lambda f: f(None),
    "Kind.static": lambda f: f(1),
    "Kind.of": lambda f: f(1),
    "instance.method": lambda f: f(1, b=3),
}
# Pickle finds a callable by its name, which can't lead both to a stand-in and to the original.
DIFFERS = {
    "Kind.inherited": ("__qualname__", "pickle"),
    "sqrt": ("pickle", "unpickled"),
    "instance.method": ("pickle", "unpickled"),
}


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", module)
    exec(LIBRARY, vars(module))
    return module


@pytest.mark.parametrize("path", CALLS)
def test_each_kind_of_callable_is_observed_and_looks_and_acts_as_it_did(library, path):
    holder, _, name = path.rpartition(".")
    owner = getattr(library, holder) if holder else library

    def state():
        seen = {
            k: v for k, v in looks(getattr(owner, name)).items() if k not in DIFFERS.get(path, ())
        }
        return seen, CALLS[path](getattr(owner, name))

    before, patches, calls = state(), Patches(), []
    observing.observe(patches, owner, name, lambda call: calls.append(1))
    assert (state(), len(calls)) == (before, 1)
    patches.undo()
    assert (state(), len(calls)) == (before, 1)


def test_an_alias_from_before_is_observed_and_a_wrong_call_gets_the_same_error(library):
    def error():
        with pytest.raises(TypeError) as raised:
            alias(1)
        return str(raised.value)

    alias, calls = library.plain, []
    bare = error()
    observing.observe(Patches(), library, "plain", lambda call: calls.append(call.kwargs))
    assert error() == bare
    alias(1, 2, d=4)
    assert calls == [{"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}]


def test_patches_can_be_undone_in_any_order(library):
    code, first, second, calls = library.plain.__code__, Patches(), Patches(), []
    observing.observe(first, library, "plain", lambda call: calls.append(1))
    observing.observe(second, library, "plain", lambda call: calls.append(2))
    for patches in (first, second):
        library.plain(1, 2, d=4)
        patches.undo()
    assert library.plain(1, 2, d=4)[:2] == (1, 2)
    assert calls == [2, 1, 2]
    assert inspect.getargs(library.plain.__code__) == inspect.getargs(code)


@pytest.mark.parametrize("fails", [False, True])
def test_a_module_that_is_half_imported_is_patched_once_it_is_whole(tmp_path, monkeypatch, fails):
    patches, seen = Patches(), []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(math, "meanwhile", raising=False, value=lambda: [
        patches.when_imported("half", lambda module: seen.append(module.last)) for _ in range(2)
    ])  # fmt: skip
    (tmp_path / "half.py").write_text(f"import math; math.meanwhile()\nlast = 1 / {not fails}")
    monkeypatch.setitem(sys.modules, "half", None)
    del sys.modules["half"]
    if fails:
        with pytest.raises(ZeroDivisionError):
            importlib.import_module("half")
    else:
        assert type(importlib.import_module("half").__spec__) is importlib.machinery.ModuleSpec
    assert seen == ([] if fails else [1, 1])


def test_stored_fields_are_read_with_none_of_the_objects_code():
    class Guarded:
        __slots__ = ("__dict__", "slot", "unset")

        def __init__(self):
            self.slot, self.plain = 1, 2

        def __getattribute__(self, name):
            raise SystemExit(name)

    class Disguised(Guarded):
        __dict__ = __class__ = property(sys.exit)

    assert stored.fields(Disguised()) == {"slot": 1, "plain": 2}
    assert stored.is_a(Disguised(), Guarded)
    assert not stored.is_a(Disguised(), dict)
