"""What an exception says, without running the job's code for one that it may yet catch."""

from __future__ import annotations

import sys
from itertools import islice
from types import WrapperDescriptorType
from typing import Any

from torch_otel.model.limits import MOST_TEXT

_LONGEST = 4 * MOST_TEXT
_DEEPEST, _WIDEST = 4, 64
_MOST_MEMBERS = 8
_SCALARS = (str, int, float, bytes, bool, type(None))


def stored(error: BaseException, name: str) -> Any:
    """One of the attributes that every exception has, past any `__getattribute__`."""
    return vars(BaseException)[name].__get__(error)


def of(error: BaseException, *, may_run_its_code: bool) -> str:
    """With its notes and, for a group, its members."""
    text = "\n".join(_lines(error, may_run_its_code, 0))
    # Cut between words, since half a secret can't be recognized.
    return text if len(text) <= _LONGEST else text[:_LONGEST].rpartition(" ")[0]


def _lines(error: BaseException, may_run_its_code: bool, depth: int) -> list[str]:
    lines = [_own_words(error, may_run_its_code)]
    if type(notes := stored(error, "__dict__").get("__notes__")) is list:
        lines += [note for note in notes if type(note) is str]
    for kind in type(error).__mro__:
        if (kind.__module__, kind.__name__) == ("builtins", "BaseExceptionGroup"):
            members = vars(kind)["exceptions"].__get__(error) if depth < _DEEPEST else ()
            for member in members[:_MOST_MEMBERS]:
                first, *more = _lines(member, may_run_its_code, depth + 1)
                lines += [f"{type(member).__name__}: {first}", *more]
    return lines


def _own_words(error: BaseException, may_run_its_code: bool) -> str:
    if may_run_its_code or _prints_harmlessly(error, 0):
        try:
            return str(error)
        except Exception:
            return "<unprintable>"
    args = stored(error, "args")
    if type(type(error).__str__) is WrapperDescriptorType:  # it would have printed them all
        return " ".join(str(each) for each in args if type(each) in _SCALARS)
    # Its `__str__` may leave an argument out for good reason, so only a sentence is taken.
    return args[0] if args and type(args[0]) is str and " " in args[0] else ""


def _prints_harmlessly(value: Any, depth: int) -> bool:
    """Whether only the standard library's code would run. Printing a tensor waits for its device."""
    kind = type(value)
    if issubclass(kind, BaseException):
        methods = (kind.__str__, kind.__repr__) if depth else (kind.__str__,)
        is_standard = all(_is_standard(getattr(each, "__objclass__", each)) for each in methods)
        parts = [*stored(value, "args")]
        if issubclass(kind, OSError):
            parts += [vars(OSError)[name].__get__(value) for name in ("filename", "filename2")]
        if type(kind.__str__) is not WrapperDescriptorType:
            parts += stored(value, "__dict__").values()
    elif kind in (list, tuple, set, frozenset, dict):
        is_standard = True
        parts = list(islice(value.items() if kind is dict else value, _WIDEST + 1))
    else:
        return _is_standard(kind) and kind.__module__ not in ("collections", "types", "functools")
    is_small = depth <= _DEEPEST and len(parts) <= _WIDEST
    return is_standard and is_small and all(_prints_harmlessly(p, depth + 1) for p in parts)


def _is_standard(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in sys.stdlib_module_names
