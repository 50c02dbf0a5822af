"""Tells a thread that has left its training loop from one that is stuck inside it.

Both are quiet. But from where the stuck one stands, the bytecode leads back to the call that ended its
last step. It reads no variable and keeps no frame.
"""

from __future__ import annotations

import dis
import functools
import sys
from bisect import bisect_right
from collections.abc import Iterator
from types import CodeType, FrameType

Site = tuple[tuple[CodeType, int], ...]
"""Each frame's code and offset, innermost first."""
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_DEAD_ENDS = (
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
)
"""Those that never go on to the next instruction."""


def here(own_frames: int = 0) -> Site:
    """Up to the script or the notebook's cell. The kernel that runs cells is a loop too."""
    found = []
    frame: FrameType | None = sys._getframe(own_frames + 1)
    while frame is not None:
        code = frame.f_code
        found.append((code, frame.f_lasti))
        if code.co_name[0] == "<" and code.co_name.startswith(("<module>", "<cell")):
            break
        frame = frame.f_back
    return tuple(found)


def has_left(site: Site, frame: FrameType) -> bool:
    """Whether the thread that is in `frame` can't get to `site` without being started anew."""
    return not any(
        code is own and _leads_to(code, standing, offset)
        for own, standing in _frames(frame)
        for code, offset in site
    )


def _frames(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    while frame is not None:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


@functools.lru_cache(maxsize=256)
def _leads_to(code: CodeType, start: int, goal: int) -> bool:
    instructions = list(dis.get_instructions(code))
    offsets = [each.offset for each in instructions]
    reached, ahead = set[int](), [bisect_right(offsets, start) - 1]
    while ahead:
        each = instructions[at := ahead.pop()]
        onward = set[int]() if each.opname.startswith(_DEAD_ENDS) else {at + 1}
        if each.opcode in _JUMPS:
            onward.add(bisect_right(offsets, each.argval) - 1)
        ahead += onward - reached - {len(offsets)}
        reached |= onward
    return bisect_right(offsets, goal) - 1 in reached
