"""Flight Recorder's dumps and torch.profiler's traces, read into a run as if ranks had exported them."""

from __future__ import annotations

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from torch_otel.model.ranks import MOST_RANKS
from torch_otel.report.collected.run import Run
from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.sources import listing
from torch_otel.report.sources.attempts import Loaded
from torch_otel.report.sources.other_tools import dumps, stalls, traces

_HEAD_BYTES = 2**16
_SIGNS = {
    "telemetry": rb'"resource(Spans|Metrics)"|\A\{"format":\d',
    "traces": rb'"(traceEvents|schemaVersion|deviceProperties)"\s*:|"ph"\s*:\s*"',
    "dumps": rb'\A\x80[\x02-\x05]|"(pg_config|profiling_name|entries)"\s*:',
}
_UNREADABLE = (OSError, EOFError, zlib.error, MemoryError, *MALFORMED)


def load(sources: list[Path], name: str) -> Loaded | None:
    """None if they hold telemetry of ours, or nothing of these tools'. Raises `InputError`."""
    paths = [each for each in sources if each.is_file()]
    paths += sorted(listing.walk(list(filter(Path.is_dir, sources)), lambda problem: None))
    if any(map(listing.stem_and_kind, paths)):
        return None
    kinds = {p: _kind_of(p) for p in paths if p.is_file() and not p.name.startswith(".")}
    if "telemetry" in kinds.values() or not any(kinds.values()):
        return None
    notes = [f"{p} was skipped: it is no dump or trace." for p, kind in kinds.items() if not kind]
    run = Run(label := sources[0].absolute().name, label)
    if found := _read_dumps([p for p in kinds if kinds[p] == "dumps"], notes):
        run.source = "dumps"
        stalls.add(run, found)
        if not any(dump.on_device for dump in found.values()):
            notes.append(
                "In Gloo's dumps a call that timed out looks finished, and a rank above "
                f"{max(found)} would not be missed. Check that every rank's dump is here."
            )
        if "traces" in kinds.values():
            notes.append("There are traces here too. Name them alone for their report.")
    else:
        run.source = "traces"
        _read_traces(run, [p for p in kinds if kinds[p] == "traces"], notes)
    if not run.ranks:
        raise InputError(" ".join([f"{name}: nothing could be read.", *notes[::-1][:8]]))
    run.settle()
    return Loaded(run, notes=notes[::-1])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as raw, gzip.open(raw) as unpacked:
        file = cast(BinaryIO, unpacked) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        if file.read(3) != b"\xef\xbb\xbf":  # an editor's mark of UTF-8
            file.seek(0)
        yield file


def _kind_of(path: Path) -> str | None:
    with contextlib.suppress(*_UNREADABLE), _opened(path) as file:
        head = file.read1(_HEAD_BYTES)  # type: ignore[attr-defined]
        if head.lstrip()[:1] in b"{[\x80":
            return next((kind for kind, sign in _SIGNS.items() if re.search(sign, head)), None)
    return None


@contextlib.contextmanager
def _skipping(path: Path, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        why = getattr(error, "strerror", None) or str(error)[:200].rstrip(".")
        notes.append(f"{path} was skipped: {why or 'it is damaged'}.")


def _newest_first(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (path.stat().st_mtime, path), reverse=True)


def _rank_in(path: Path, pattern: str) -> int | None:
    found = re.findall(pattern, path.name, re.ASCII | re.IGNORECASE)
    return int(found[-1]) if found else None


def _read_dumps(paths: list[Path], notes: list[str]) -> dict[int, dumps.Dump]:
    found: dict[int, dumps.Dump] = {}
    for path in _newest_first(paths):
        with _skipping(path, notes), _opened(path) as file:
            dump, rank = dumps.read(file, path.stat().st_mtime), _rank_in(path, r"rank\D?(\d+)")
            rank = _rank_in(path, r"\d+") if rank is None else rank
            if rank is None or rank >= MOST_RANKS:
                raise ValueError("only a dump's name says whose it is, so end that with its rank")
            if found.setdefault(rank, dump) is not dump:
                raise ValueError(f"there is a newer dump of rank {rank}")
    return found


def _read_traces(run: Run, paths: list[Path], notes: list[str]) -> None:
    """A profiler with a repeating schedule writes a file for each cycle."""
    by_rank: dict[int, list[traces.Cycle]] = {}
    for path in _newest_first(paths):
        with _skipping(path, notes), _opened(path) as file:
            named = _rank_in(path, r"(?:rank|worker)\D?(\d{1,6})(?!\d)") or 0
            cycle = traces.read(file, str(path), named)
            later = by_rank.setdefault(cycle.rank, [])
            if any(
                not (cycle.numbers and each.numbers) or cycle.numbers & each.numbers
                for each in later
            ):
                raise ValueError(f"there is a newer trace of rank {cycle.rank}")
            later.append(cycle)
    for cycles in by_rank.values():
        traces.add(run, sorted(cycles, key=lambda cycle: min(cycle.numbers, default=0)))
