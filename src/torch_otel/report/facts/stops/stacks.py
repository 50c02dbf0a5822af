"""Stacks as ranks export them, which is Python's own text."""

from __future__ import annotations

import re

from torch_otel.report.collected.cut_text import CUT_STACK
from torch_otel.report.facts.places import Place

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n((?:    .*\n?)*)', re.MULTILINE)
_OURS = re.compile(r"[/\\](torch_otel|opentelemetry[/\\]instrumentation[/\\]pytorch)[/\\]")
_PLUMBING = re.compile(
    r"^<(?!stdin|ipython)|-packages[/\\]torch[/\\]|[/\\]python3\.\d+t?[/\\](?!\w+-packages)"
)


def without_our_frames(stack: str) -> str:
    return _FRAME.sub(lambda frame: "" if _OURS.search(frame[1]) else frame[0], stack)


def place_of(stack: str) -> Place | None:
    """The innermost frame outside installed packages, or else outside torch and Python."""
    if CUT_STACK in stack:
        return None
    frames = [f for f in _FRAME.finditer(without_our_frames(stack)) if not _PLUMBING.search(f[1])]
    frames = [frame for frame in frames if "-packages" not in frame[1]] or frames
    if not frames:
        return None
    file, line, function, source = frames[-1].groups()
    return Place(file, int(line), function, source.partition("\n")[0].strip() or None)
