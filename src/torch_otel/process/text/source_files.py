"""The job's source code, read so that a hung file system can't hold up the watchdog or the exit."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import tokenize
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from torch_otel.capture import bounded
from torch_otel.capture.system import places
from torch_otel.model.records import Place

MASK = "***"
_PATIENCE_S = 1.5

_last_read: Future[None] | None = None


def line(file: str, number: int) -> str:
    """Empty where there is none."""
    lines = _lines(file)
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""


def line_without_literals(file: str, number: int) -> tuple[str, str]:
    """Its code with every string masked, and its comment. Both are empty where we can't be sure."""
    return _without_literals(_lines(file)).get(number, ("", ""))


def loops_around(stack: Sequence[Place]) -> list[str]:
    """The `for` and `while` statements that a stack is inside, going by the source's indentation."""
    loops = []
    for frame in stack:
        if places.is_plumbing(frame.file):
            continue
        depth = None
        for number, text in reversed(list(enumerate(_lines(frame.file)[: frame.line], 1))):
            code = text.lstrip()
            indent = len(text) - len(code)
            if not code or code.startswith(("#", ")")) or (depth is not None and indent >= depth):
                continue
            depth = indent
            if code.startswith(("for ", "while ")):
                loops.append(f"{os.path.basename(frame.file)}:{number}")
            if not depth or code.startswith(("def ", "async def ")):
                break
    return loops


def _lines(file: str) -> tuple[str, ...]:
    try:
        return _read(file)
    except TimeoutError:  # which isn't cached, so the file is tried again
        return ()


@functools.lru_cache(maxsize=128)
def _read(file: str) -> tuple[str, ...]:
    global _last_read
    if _last_read is None or _last_read.done():  # while one read hangs, no other is begun
        lines: list[str] = []  # not through `Future.result`, which we observe as a wait for data
        reading = bounded.within(_PATIENCE_S, lambda: lines.extend(linecache.getlines(file)))
        if reading.done():
            return tuple(lines)
        _last_read = reading
    raise TimeoutError(file)


@functools.lru_cache(maxsize=128)
def _without_literals(lines: tuple[str, ...]) -> dict[int, tuple[str, str]]:
    """One line can't tell that it is inside a long string, so the file is read from its start."""
    code: dict[int, str] = {}
    comments: dict[int, str] = {}
    column: dict[int, int] = {}
    sure_until = 0
    for kind, text, start, end in _tokens(lines):
        if kind == tokenize.ERRORTOKEN:  # such as a quote that is never closed
            break
        if kind in (tokenize.NEWLINE, tokenize.NL):
            sure_until = start[0]
        elif kind == tokenize.COMMENT:
            comments[start[0]] = " " * (start[1] - column.get(start[0], 0)) + text
        elif text.strip():
            shown = f'"{MASK}"' if kind == tokenize.STRING else text
            gap = " " * (start[1] - column.get(start[0], start[1]))
            code[start[0]] = code.get(start[0], "") + gap + shown
            code.update(dict.fromkeys(range(start[0] + 1, end[0] + 1), shown))
            column[end[0]] = end[1]
    return {n: (code.get(n, ""), comments.get(n, "")) for n in range(1, sure_until + 1)}


def _tokens(lines: Sequence[str]) -> Iterator[tuple[int, str, tuple[int, int], tuple[int, int]]]:
    """Up to any error. An f-string is one token, as it was before Python 3.12."""
    opened: list[tuple[int, int]] = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for kind, text, start, end, _ in tokenize.generate_tokens(iter(lines).__next__):
            name = tokenize.tok_name[kind]
            if name.endswith("STRING_START"):
                opened.append(start)
            elif name.endswith("STRING_END"):
                start = opened.pop()
                if not opened:
                    yield tokenize.STRING, text, start, end
            elif not opened:
                yield kind, text, start, end
