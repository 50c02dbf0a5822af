"""A series of files that stays within its share of `OUTPUT_LIMIT`."""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque
from pathlib import Path

from torch_otel.capture import guard
from torch_otel.export.filing import PARTS, Kind, Line


class Series:
    """Only one thread uses it. Its methods raise `OSError`, and never leave half a line."""

    def __init__(self, stem: Path, kind: Kind, limit: float) -> None:
        self._stem, self._kind, self._room = stem, kind, limit * kind.share
        self._sizes = {0: 0}
        """Of its parts, by number."""

    def resume(self, beside: list[Path]) -> list[Path]:
        """Go on from an earlier process's files, without any line that a kill tore. Returns them."""
        pattern = (
            re.escape(f"{self._stem.name}.{self._kind.name}")
            + rf"(?:\.(\d+))?\.{self._kind.extension}"
        )
        parts = {
            int(found[1] or 0): path
            for path in beside
            if (found := re.fullmatch(pattern, path.name))
        }
        if parts and not self._kind.is_replaced:
            os.truncate(newest := parts[max(parts)], newest.read_bytes().rfind(b"\n") + 1)
            self._sizes |= {part: path.stat().st_size for part, path in parts.items()}
        return [parts[part] for part in sorted(parts)]

    def take_from(self, lines: deque[Line]) -> None:
        """Write and remove the first of them, and those after it that go in the same file."""
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        if self._kind.is_replaced:
            self._replace(lines[0].text)
            lines.popleft()
            return
        part = max(self._sizes)
        if self._sizes[part] and not self._fits(part, lines[0]):
            self._sizes[part := part + 1] = 0
        if not self._make_room(part, max(len(lines[0].text), self._room / PARTS)):
            guard.dropped["spans"] += lines.popleft().items
            return
        first = lines[0]
        # Unbuffered and reopened each time: nothing for a kill to lose or a fork to repeat.
        with self._path(f".{part:04d}").open("ab", buffering=0) as file:
            try:
                while (
                    lines
                    and lines[0].owner == first.owner
                    and (lines[0] is first or self._fits(part, lines[0]))
                ):
                    rest = memoryview(lines[0].text)
                    while rest:
                        rest = rest[file.write(rest) :]
                    self._sizes[part] += len(lines.popleft().text)
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(self._sizes[part])
                raise

    def _fits(self, part: int, line: Line) -> bool:
        return self._sizes[part] + len(line.text) <= self._room / PARTS

    def _make_room(self, part: int, size: float) -> bool:
        """For the newest part to grow to that size. The oldest go first."""
        kept = {part, 0} if self._kind.keeps_first else {part}
        if size + sum(self._sizes[each] for each in kept - {part}) > self._room:
            return False
        for oldest in sorted(self._sizes.keys() - kept):
            if sum(self._sizes.values()) - self._sizes[part] + size <= self._room:
                break
            self._path(f".{oldest:04d}").unlink(missing_ok=True)
            del self._sizes[oldest]
            guard.dropped["files"] += 1
        return True

    def _replace(self, text: bytes) -> None:
        """A reader, or a kill, finds either the old one or the new."""
        path = self._path("")
        draft = path.with_name(f".{path.name}.new")
        try:
            draft.write_bytes(text)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, part: str) -> Path:
        kind = self._kind
        return self._stem.with_name(f"{self._stem.name}.{kind.name}{part}.{kind.extension}")
