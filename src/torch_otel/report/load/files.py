"""Finds a run in a folder or a file, and reads no more files than that needs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.load import documents
from torch_otel.report.load.attempts import Attempts, Loaded
from torch_otel.report.load.otlp import Span

OnProgress = Callable[[int, int], object]
"""Gets the bytes read so far, and the bytes to read."""

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson)(\.\d+)?(\.gz)?$", re.IGNORECASE)
_OWN_METRICS = re.compile(r"\.metrics\.\d+\.jsonl")


def load(sources: list[Path], wanted: str | None, on_progress: OnProgress) -> Loaded:
    """From one file, or from any number of folders."""
    runs, notes, source = Attempts(wanted), list[str](), sources[-1]
    batches = [[source]]
    if source.is_dir():
        batches = _batches(sources, runs)
        if not batches and not runs.starts:
            raise InputError(f"{source}: no .jsonl or .json files of traces in this folder")
    for paths in batches:
        _read(paths, runs, notes, on_progress)
        if runs.settled():
            break
    return runs.loaded(str(source), notes)


def _batches(folders: list[Path], runs: Attempts) -> list[list[Path]]:
    """The files of each run, newest first. A run's own files are known by their first span."""
    by_run: dict[tuple[str, str], list[Path]] = {}
    mixed = []
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if not _DATA_FILE.search(path.name) or _OWN_METRICS.search(path.name) or not path.is_file():
            continue
        if path.name.startswith("._"):
            continue  # macOS adds these to archives
        first = _first_span(path) if re.match(r"rank\d+\..*\.traces\.", path.name) else None
        if first is None:
            mixed.append(path)
        else:
            by_run.setdefault(runs.note(first), []).append(path)
    if mixed:
        return [[*mixed, *(path for paths in by_run.values() for path in paths)]]
    newest_first = sorted(filter(runs.wants, by_run), key=runs.starts.__getitem__, reverse=True)
    # A process that is instrumented anew under one run id goes on in the same file.
    return [
        [path for other, paths in by_run.items() if other[0] == key[0] for path in paths]
        for key in newest_first
    ]


def _first_span(path: Path) -> Span | None:
    with contextlib.suppress(InputError, *MALFORMED):  # a full read will name the problem
        for _, spans in documents.read(path, lambda note: None, lambda done: None):
            for span in spans:
                return span
    return None


def _read(paths: list[Path], runs: Attempts, notes: list[str], on_progress: OnProgress) -> None:
    sizes = {path: path.stat().st_size for path in paths if path.exists()}
    total, before = sum(sizes.values()), 0

    def advance(bytes_of_this_file: int) -> None:
        on_progress(before + bytes_of_this_file, total)

    for path, size in sizes.items():
        if path.exists():  # a live job may have rotated it away
            for line, spans in documents.read(path, notes.append, advance):
                runs.add_all(spans, f"{path}:{line}")
        before += size
