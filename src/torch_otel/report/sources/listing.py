"""Lists the files of traces in folders, among whatever else people keep there."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_otel.report.sources import lines

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson)(\.\d+)?(\.gz)?$", re.IGNORECASE)
_OWN_FILE = re.compile(r"(rank\d+\..*)\.(traces(?:\.rare|\.latest)?|steps|rollups)\.")
_OWN_METRICS = re.compile(r"\.metrics\.\d+\.jsonl")
_OTLP_KEY = re.compile(r'"resource(Spans|Metrics|Logs|Profiles)"\s*:|^\{"format":\d+,"run":')
_HEAD_CHARACTERS = 2**16
NOT_OTLP = "was skipped: it is not OTLP data."


def data_files(folders: list[Path], on_problem: Callable[[str], object]) -> list[Path]:
    """Links are followed, and a file that several paths lead to is listed once."""
    found: dict[Path, Path] = {}
    for path in walk(folders, on_problem):
        is_data = _DATA_FILE.search(path.name) and not _OWN_METRICS.search(path.name)
        if is_data and not path.name.startswith("._") and path.is_file():  # macOS adds ._ files
            found.setdefault(path.resolve(), path)
    return sorted(found.values())


def stem_and_kind(path: Path) -> tuple[Path, str] | None:
    """If it is named as our file exporter names them. One process's files share a stem."""
    found = _OWN_FILE.match(path.name)
    return (path.with_name(found[1]), found[2]) if found else None


def with_their_rest(files: list[Path]) -> list[Path]:
    """A rank's traces are named, and its steps and failures lie beside them."""
    stems = {found[0] for path in files if (found := stem_and_kind(path))}
    beside = [
        path
        for folder in {stem.parent for stem in stems}
        for path in sorted(folder.iterdir())
        if (found := stem_and_kind(path)) and found[0] in stems and found[1] != "traces"
    ]
    return list(dict.fromkeys([*files, *filter(lambda p: _DATA_FILE.search(p.name), beside)]))


def is_unrelated(path: Path) -> bool:
    """Whether it begins with something other than OTLP. An empty or unreadable file doesn't."""
    head = ""
    with contextlib.suppress(OSError, EOFError, zlib.error), path.open("rb") as file:
        for line in lines.read(file, _HEAD_CHARACTERS):
            head += line.strip("\x00\ufeff \t\n")
            if _OTLP_KEY.search(head[-len(line) - 32 :]):
                return False
            if len(head) >= _HEAD_CHARACTERS:
                break
    return not '{"resourceSpans":'.startswith(head)


def walk(folders: list[Path], on_problem: Callable[[str], object]) -> Iterator[Path]:
    def refused(error: OSError) -> None:
        on_problem(f"{error.filename} was skipped: {error.strerror}.")

    visited = set()
    for folder in folders:
        for parent, children, names in os.walk(folder, onerror=refused, followlinks=True):
            if (real := os.path.realpath(parent)) in visited:  # a link may lead back up
                children.clear()
                continue
            visited.add(real)
            children.sort()
            if any(map(_OWN_FILE.match, names)) and "profiles" in children:
                children.remove("profiles")  # the ranks have summed those up
            for path in (Path(parent, name) for name in names):
                if path.is_symlink() and not os.path.exists(path):
                    on_problem(f"{path} was skipped: it is a link that leads nowhere.")
                yield path
