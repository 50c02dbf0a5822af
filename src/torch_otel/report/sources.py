"""Finds the run to report on, in a folder, a file or Jaeger."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch_otel.model import names
from torch_otel.report import documents, otlp
from torch_otel.report.jaeger import Jaeger
from torch_otel.report.otlp import InputError, Span
from torch_otel.report.progress import Progress
from torch_otel.report.run import Run

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson)(\.\d+)?(\.gz)?$", re.IGNORECASE)
_OWN_METRICS = re.compile(r"\.metrics\.\d+\.jsonl")
_CLOCK_SKEW_NS = 600 * 10**9
DEFAULT_LOOKBACK_S = 7 * 86_400.0


@dataclass
class Loaded:
    run: Run
    others: list[str] = field(default_factory=list)
    """The ids that `--run` would take for the source's other runs and attempts, newest first."""
    notes: list[str] = field(default_factory=list)
    status: int | None = None
    """The job's exit status, where we ran it."""


def load(
    source: str,
    wanted: str | None = None,
    headers: dict[str, str] | None = None,
    lookback_s: float = DEFAULT_LOOKBACK_S,
) -> Loaded:
    if re.match(r"https?://", source, re.IGNORECASE):
        return _from_jaeger(Jaeger(source, headers or {}, lookback_s), wanted)
    path = Path(source).expanduser()
    try:
        if not path.exists():
            hint = "; a Jaeger URL starts with http://" if re.search(r":\d+", source) else ""
            raise InputError(f"{source}: no such file or folder{hint}")
        return _from_files(path, wanted)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None


class _Runs:
    """Sorts spans into attempts."""

    def __init__(self, wanted: str | None) -> None:
        self.starts: dict[tuple[str, str], int] = {}
        self._wanted = wanted
        self._runs: dict[tuple[str, str], Run] = {}

    def note(self, span: Span) -> tuple[str, str]:
        run_id = str(span.attributes[names.RUN_ID])
        key = run_id, str(span.attributes.get(names.ATTEMPT_ID, run_id))
        if key not in self.starts or span.start < self.starts[key]:
            self.starts[key] = span.start
        return key

    def wants(self, key: tuple[str, str]) -> bool:
        return self._wanted is None or self._wanted in key

    def add(self, span: Span) -> None:
        key = self.note(span)
        run = self._runs.get(key)
        if run is None and self.wants(key):
            run = self._runs[key] = Run(*key)
        if run is not None:
            run.add(span)

    def best(self) -> Run | None:
        return max(self._runs.values(), key=lambda r: (r.is_a_job, r.start), default=None)

    def settled(self) -> bool:
        best = self.best()
        return best is not None and best.is_a_job and not best.is_joining

    def loaded(self, source: str, notes: list[str]) -> Loaded:
        best = self.best()
        newest_first = sorted(self.starts, key=self.starts.__getitem__, reverse=True)
        if best is None and newest_first:
            listed = ", ".join(dict.fromkeys(run_id for run_id, _ in newest_first[:20]))
            raise InputError(f"{source}: no run {self._wanted!r}; it has {listed}")
        if best is None:
            raise InputError("; ".join([f"{source}: no spans of torch-otel's", *notes]))
        taken = self._gather_joining(best) if best.is_joining else {best.attempt_id}
        others = [
            attempt if run == best.run_id else run
            for run, attempt in newest_first
            if attempt not in taken
        ]
        return Loaded(best, list(dict.fromkeys(others)), notes)

    def _gather_joining(self, best: Run) -> set[str]:
        """Until they have joined, hosts have ids of their own. Returns the attempts now in `best`."""
        taken = {best.attempt_id}
        for run in sorted(self._runs.values(), key=lambda run: -run.start):
            alike = run.world_size == best.world_size and best.ranks.keys().isdisjoint(run.ranks)
            if alike and run.is_joining:
                last_seen = max(rank.stall.span.end for rank in run.ranks.values() if rank.stall)
                if last_seen > best.start - _CLOCK_SKEW_NS:
                    best.ranks.update(run.ranks)
                    best.spans += run.spans
                    taken.add(run.attempt_id)
        return taken


def _from_files(source: Path, wanted: str | None) -> Loaded:
    runs, notes = _Runs(wanted), list[str]()
    batches = [[source]]
    if source.is_dir():
        batches = _batches(source, runs)
        if not batches and not runs.starts:
            raise InputError(f"{source}: no .jsonl or .json files of traces in this folder")
    for paths in batches:
        with Progress(sum(path.stat().st_size for path in paths if path.exists())) as progress:
            for path in paths:
                if path.exists():  # a live job may have rotated it away
                    _read(path, runs, notes, progress)
                progress.next_file()
        if runs.settled():
            break
    return runs.loaded(str(source), notes)


def _batches(folder: Path, runs: _Runs) -> list[list[Path]]:
    """The files of each run, newest first. A run's own files are known by their first span."""
    by_run: dict[tuple[str, str], list[Path]] = {}
    mixed = []
    for path in sorted(folder.rglob("*")):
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
    with contextlib.suppress(InputError, *otlp.MALFORMED):  # a full read will name the problem
        for _, document in documents.read(path, lambda note: None, lambda done: None):
            for span in otlp.spans(document):
                return span
    return None


def _read(path: Path, runs: _Runs, notes: list[str], progress: Progress) -> None:
    for line, document in documents.read(path, notes.append, progress.update):
        _add_all(runs, otlp.spans(document), f"{path}:{line}")


def _add_all(runs: _Runs, spans: Iterable[Span], where: str) -> None:
    try:
        for span in spans:
            runs.add(span)
    except otlp.MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{where}: not OTLP trace data as expected: {cause}") from None


def _from_jaeger(jaeger: Jaeger, wanted: str | None) -> Loaded:
    if jaeger.trace_id and wanted is None:
        found = jaeger.trace(jaeger.trace_id)
        if not found:
            raise InputError(f"{jaeger.url}: no trace {jaeger.trace_id} of torch-otel's")
        wanted = _Runs(None).note(found[0])[1]
    runs, services = _Runs(wanted), jaeger.services()
    # Set-up traces list the runs cheaply. Where they have expired, everything is read.
    home = {
        runs.note(span): service
        for service in services
        for span in jaeger.search(service, names.SETUP, jaeger.earliest)
    }

    def searches() -> Iterator[tuple[list[str], int]]:
        for key in sorted(filter(runs.wants, home), key=runs.starts.__getitem__, reverse=True):
            yield [home[key]], runs.starts[key] - _CLOCK_SKEW_NS
        yield services, jaeger.earliest

    for chosen, since in searches():
        for service in chosen:
            _add_all(runs, jaeger.search(service, None, since), jaeger.url)
        if runs.settled():
            break
    if not runs.starts:
        raise InputError(
            f"{jaeger.url}: no traces of torch-otel's; for an old run, raise --lookback"
        )
    return runs.loaded(jaeger.url, jaeger.notes)
