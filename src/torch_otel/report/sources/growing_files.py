"""Reads the files of a running job again and again, and each time only what was added."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from torch_otel.model.step_table import Block
from torch_otel.report.collected import otlp
from torch_otel.report.errors import MALFORMED
from torch_otel.report.sources import documents, export_lines, lines
from torch_otel.report.sources.attempts import Attempts
from torch_otel.report.sources.files import Files


class GrowingFiles(Files):
    """Any number of hosts may be appending to them, each to files of its own."""

    def __init__(self, sources: list[Path], runs: Attempts, notes: list[str]) -> None:
        super().__init__(sources, runs, notes)
        self._read_up_to: dict[Path, int] = {}
        self._bad_line_at: dict[Path, int] = {}
        self._replaced_at: dict[Path, int] = {}

    def _read_file(self, path: Path, on_progress: Callable[[int], object], skip: range) -> None:
        try:
            status = path.stat()
            is_replaced_whole = ".latest." in path.name or ".rollups." in path.name
            if is_replaced_whole and self._replaced_at.get(path) != status.st_mtime_ns:
                self._replaced_at[path], self._read_up_to[path] = status.st_mtime_ns, 0
            size, position = status.st_size, self._read_up_to.get(path, 0)
            if size != position and not self._read_lines(path, position * (size > position), skip):
                self._read_up_to[path] = size
                super()._read_file(path, on_progress, skip)  # it was saved in some other way
        except FileNotFoundError:
            pass  # it was rotated away
        except OSError as error:
            self._note(f"{path} was skipped: {error.strerror}.")

    def _read_lines(self, path: Path, position: int, skip: range) -> bool:
        """False if the file isn't lines of export requests, as exporters write them."""
        with path.open("rb") as file:
            if not documents.begins_as_ours(file.read(16).rstrip(b"\0").decode("latin-1")):
                return False
            file.seek(position)
            while (line := lines.next_line(file, documents.MOST_CHARACTERS, skip)).endswith(b"\n"):
                if not self._add(line, path):
                    # On a network file system, a line's end may arrive before its middle.
                    if self._bad_line_at.get(path) != position:
                        self._bad_line_at[path] = position
                        break
                    self._note(f"{path} has lines that can't be read, and they are left out.")
                self._read_up_to[path] = position = file.tell()
        return True

    def _add(self, line: bytes, path: Path) -> bool:
        """False if it isn't JSON. Raises `InputError` for JSON that isn't what it should be."""
        try:
            spans: Iterable[otlp.Span | Block] | None = export_lines.decode(text := line.decode())
            if spans is None:
                spans = otlp.items(json.loads(text) if text.strip() else {})
        except MALFORMED:
            return False
        self._runs.add_all(spans, str(path))
        return True
