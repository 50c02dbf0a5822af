"""Makes the most of attributes that a backend or the SDK has cut short, and notes their names."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from torch_otel.model import names, outline

_LISTS_OF_OBJECTS = (
    names.STEP_BLOCKS,
    names.RUN_GROUPS,
    names.RUN_CALLS,
    names.RUN_PLACES,
    *(names.RUN_OBSERVED + kind for kind in names.OBSERVED),
    names.RUN_INTERRUPTIONS,
    names.STALL_GROUPS,
    names.STALL_IN_FLIGHT,
    names.STALL_HISTORY,
    names.LAST_CALLS,
)
_STACKS = (names.STACK, names.STALL_AUTOGRAD_STACK, names.STALL_WORKER_STACK)
CUT_STACK = "\n  (The innermost calls were cut off.)\n"


def mend(found: dict[str, Any], cut: set[str]) -> None:
    """Adds the names of those that were cut to `cut`."""
    for name in found.keys() & _LISTS_OF_OBJECTS:
        if len(whole := [text for text in found[name] if not _is_cut(text)]) < len(found[name]):
            found[name] = whole
            cut.add(name)
    for name in found.keys() & _STACKS:
        if str(found[name]).startswith('  File "') and not found[name].endswith("\n"):
            found[name] += CUT_STACK
            cut.add(name)
    if _is_cut(str(found.get(names.TRAIL))):
        found[names.TRAIL] = _whole_keys(found[names.TRAIL])
        cut.add(names.TRAIL)
    if names.STEP_OUTLINE in found and not outline.is_whole(str(found[names.STEP_OUTLINE])):
        del found[names.STEP_OUTLINE]  # the step's spans stand in for it
        cut.add(names.STEP_OUTLINE)


def _is_cut(text: str) -> bool:
    if text.startswith('{"format"'):  # a block has no inner object, and there are many to check
        return not text.endswith("}")
    with contextlib.suppress(ValueError):
        return text.startswith("{") and json.loads(text) is None
    return True


def _whole_keys(text: str) -> str:
    while (end := text.rfind(', "')) > 0:
        if not _is_cut((text := text[:end]) + "}"):
            return text + "}"
    return "{}"
