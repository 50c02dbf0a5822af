"""Finds a run in folders and files, and reads no more of them than that needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Wanted
from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.sources import documents, listing, skimming
from torch_otel.report.sources.attempts import Attempts

OnProgress = Callable[[int, int], object]
"""Gets the bytes read so far, and the bytes to read."""


class Files:
    """Reads folders and files into `runs`. What it leaves out, it says in `notes`."""

    def __init__(self, sources: list[Path], runs: Attempts, notes: list[str]) -> None:
        self._sources, self._runs, self._notes = sources, runs, notes
        self._owners: dict[Path, tuple[str, str]] = {}
        """By stem, the run and attempt that a process's files begin with."""
        self._skipped: set[Path] = set()

    def read(self, on_progress: OnProgress = lambda done, total: None) -> None:
        for paths in self._batches():
            self._read_batch(paths, on_progress)
            if self._runs.settled():
                break

    def empty_folders(self) -> list[Path]:
        folders = filter(Path.is_dir, self._sources)
        return [f for f in folders if self._skipped.issuperset(listing.data_files([f], self._note))]

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    def _batches(self) -> list[list[Path]]:
        """The files of each run, newest first. A file that may hold any run makes them one batch."""
        runs, by_run = self._runs, dict[tuple[str, str], list[Path]]()
        mixed = listing.with_their_rest([each for each in self._sources if not each.is_dir()])
        by_stem: dict[Path, list[Path]] = {}
        for path in listing.data_files(list(filter(Path.is_dir, self._sources)), self._note):
            if found := listing.stem_and_kind(path):
                by_stem.setdefault(found[0], []).append(path)
            elif not self._skips(path):
                mixed.append(path)
        for stem, paths in by_stem.items():
            paths.sort(key=lambda path: ".traces." not in path.name)  # they give the world's size
            owner = self._owner(stem, paths)
            (by_run.setdefault(owner, []) if owner else mixed).extend(paths)
        if mixed:
            return [[*mixed, *(path for paths in by_run.values() for path in paths)]]
        newest_first = sorted(filter(runs.wants, by_run), key=runs.starts.__getitem__, reverse=True)
        # A process that is instrumented anew under one run id goes on in the same file.
        return [
            [path for other, paths in by_run.items() if other[0] == key[0] for path in paths]
            for key in newest_first
        ]

    def _skips(self, path: Path) -> bool:
        if path not in self._skipped and listing.is_unrelated(path):
            self._skipped.add(path)
            self._note(f"{path} {listing.NOT_OTLP}")
        return path in self._skipped

    def _owner(self, stem: Path, paths: list[Path]) -> tuple[str, str] | None:
        if stem not in self._owners:
            with contextlib.suppress(InputError, *MALFORMED):  # a full read will name the problem
                read = (
                    documents.read(path, lambda note: None, lambda done: None) for path in paths
                )
                items = (item for lines in read for _, found in lines for item in found)
                if isinstance(first := next(items, None), Span):
                    self._owners[stem] = self._runs.note(first)
        return self._owners.get(stem)

    def _read_batch(self, paths: list[Path], on_progress: OnProgress) -> None:
        sizes = {path: path.stat().st_size for path in paths if path.exists()}
        total, before = sum(sizes.values()), 0
        skips = skimming.bytes_to_skip(sizes) if self._runs.keeping[:2] == Wanted()[:2] else {}

        def advance(bytes_of_this_file: int) -> None:
            on_progress(before + bytes_of_this_file, total)

        for path, size in sizes.items():
            skip = skips.get(path, range(0))
            if path.exists():  # a live job may have rotated it away
                self._read_file(path, advance, skip)
            before += size

    def _read_file(self, path: Path, on_progress: Callable[[int], object], skip: range) -> None:
        for line, spans in documents.read(path, self._note, on_progress, skip):
            self._runs.add_all(spans, f"{path}:{line}")
