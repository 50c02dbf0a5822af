"""Finds the line of the user's code that a thread is at. It reads no variable and keeps no frame."""

from __future__ import annotations

import enum
import functools
import gc
import itertools
import operator
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch_otel.model.records import Place

_PLUMBING = ("torch", "torch_otel", "opentelemetry.instrumentation.pytorch")
_TYPED_IN = ("<stdin>", "<ipython", "<python-input")
DEEPEST = 256
_MODULE_CALLS = ("_call_impl", "forward")
_UNNAMED = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")


class _Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    """Installed, but neither torch nor Python nor ours."""
    PLUMBING = enum.auto()


def innermost(frame: FrameType | None) -> Place | None:
    return at(found) if (found := users_frame(frame)) else None


def users_frame(frame: FrameType | None) -> FrameType | None:
    """A job that is itself an installed package has only library frames, and gets the innermost."""
    in_library = None
    for _ in range(DEEPEST):
        if frame is None:
            break
        owner = _owner(frame.f_code.co_filename)
        if owner is _Owner.USER:
            return frame
        if owner is _Owner.LIBRARY and in_library is None:
            in_library = frame
        frame = frame.f_back
    return in_library


def of_caller(own_frames: int = 0) -> Place | None:
    """It is quicker for knowing how many frames, at least, are ours."""
    return innermost(sys._getframe(own_frames + 1))


def working_frame(ident: int) -> FrameType | None:
    """On a device, a thread that C++ made runs the backward pass for it, and may be in a hook."""
    frames = all_frames()
    own = frames.pop(ident, None)
    if own is not None and own.f_code.co_name == "_engine_run_backward":
        return next((f for f in frames.values() if _is_autograds(f) and users_frame(f)), own)
    return own


def outside_the_model(frame: FrameType | None) -> Place | None:
    """The line that called the model which this frame is in, or else its own."""
    outside = frame
    for each, _ in itertools.islice(traceback.walk_stack(frame), DEEPEST):
        outside = each.f_back if each.f_code.co_name in _MODULE_CALLS else outside
    return innermost(outside)


def stack_of(frame: FrameType | None) -> list[Place]:
    """Outermost first."""
    return Place.all_of(traceback.walk_stack(frame))[::-1] if frame else []


def is_plumbing(file: str) -> bool:
    return _owner(file) is _Owner.PLUMBING


def all_frames() -> dict[int, FrameType]:
    """Of the other threads. The caller's own would form a cycle that keeps all of them alive."""
    frames: dict[int, FrameType] = _without_collecting(sys._current_frames)
    del frames[threading.get_ident()]
    return frames


def error_being_handled(ident: int) -> BaseException | None:
    """By that thread, in an `except`, a `finally` or an `__exit__`."""
    found = _without_collecting(sys._current_exceptions).get(ident)
    return found[1] if type(found) is tuple else found  # type: ignore[no-any-return]


def _without_collecting(of_threads: Callable[[], Any]) -> Any:
    if sys.version_info[:2] != (3, 11):
        return of_threads()
    # Python 3.11 can deadlock if it collects garbage in there (CPython's gh-106883), so we pause the
    # collector. One `list` call runs it all in C, where no other thread can see that, or lose a
    # `gc.disable()` of its own.
    before, after = itertools.tee(map(operator.call, [gc.isenabled]))
    actions: list[Callable[[], Any]] = [gc.disable, of_threads, gc.enable]
    results = list(
        map(operator.call, itertools.compress(actions, itertools.chain(before, [True], after)))
    )
    return results.pop(len(results) // 2)


def _is_autograds(frame: FrameType) -> bool:
    """A thread that Python started has one of these at the bottom of its stack."""
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name not in ("_bootstrap", "<module>", "_run_module_as_main")


def at(frame: FrameType) -> Place:
    code = named = frame.f_code
    if (
        code.co_name in _UNNAMED
        and frame.f_back
        and frame.f_back.f_code.co_filename == code.co_filename
    ):
        named = frame.f_back.f_code
    return Place(code.co_filename, frame.f_lineno or code.co_firstlineno, named.co_name)


@functools.lru_cache(maxsize=2048)
def _owner(file: str) -> _Owner:
    def is_under(*folders: str) -> bool:
        return file.startswith(tuple(os.path.join(folder, "") for folder in folders))

    if file.startswith("<"):  # generated code, such as an FX graph's
        return _Owner.USER if file.startswith(_TYPED_IN) else _Owner.PLUMBING
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _PLUMBING)
    if is_under(*(folder for folders in packages for folder in folders)):
        return _Owner.PLUMBING
    if "site-packages" in file or "dist-packages" in file:
        return _Owner.LIBRARY
    python = os.path.dirname(os.__file__), sysconfig.get_path("scripts")
    return _Owner.PLUMBING if is_under(*python) or "torchinductor_" in file else _Owner.USER
