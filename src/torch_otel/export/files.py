"""OTLP JSON Lines files: a folder per run, and a set of files per process so none is shared."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import socket
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, MetricsData
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from torch_otel.capture import guard
from torch_otel.export import other_spans, otlp_json
from torch_otel.export.sending import Sender
from torch_otel.model import names, settings
from torch_otel.model.identity import Identity

_PARTS = 8
_MOST_UNWRITTEN_BYTES = 4_000_000
_identity: Callable[[], Identity] | None = None


def run_folder(run_id: str) -> Path:
    """A run id is the user's text: it may hold anything, and must stay inside the folder."""
    name = re.sub(r"[^\w.-]", "_", run_id, flags=re.ASCII).lstrip(".")[:100]
    if name != run_id:
        name += "-" + hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:8]
    return _output.folder / name


class _Output:
    """Where this process writes. Made absolute early, since the job may change directory."""

    def __init__(self) -> None:
        self.configure(settings.load())

    def configure(self, chosen: settings.Settings) -> None:
        self.folder = Path(chosen.output_dir).expanduser().absolute()
        self.part_size = chosen.output_limit * 1e6 / 2 / _PARTS  # half for each signal


_output = _Output()
configure = _output.configure


class _Line(NamedTuple):
    folder: Path
    rank: int
    text: bytes
    items: int
    """How many spans, or exports of metrics, are lost with it."""

    @classmethod
    def of(cls, run: tuple[str, int], message: otlp_json.Json, items: int) -> _Line:
        text = json.dumps(message, separators=(",", ":")).encode() + b"\n"
        return cls(run_folder(run[0]), run[1], text, items)


class _RotatingFile:
    """At the limit the oldest part goes, but never the first, which holds the set-up."""

    def __init__(self, signal: str, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank
        host = re.sub(r"[^\w-]", "_", socket.gethostname())
        self._stem = f"rank{rank}.{host}.{os.getpid()}-{os.urandom(3).hex()}.{signal}"
        self._part = self._size = 0
        self._later_parts: deque[Path] = deque()
        _tell_runner(folder, rank, stalled=False)

    def is_for(self, line: _Line) -> bool:
        return (line.folder, line.rank) == (self.folder, self.rank)

    def take_from(self, lines: deque[_Line]) -> None:
        """Write and remove the first of them, and those after it that go in the same part."""
        if not self._has_room(lines[0]):
            self._rotate()
        self.folder.mkdir(parents=True, exist_ok=True)
        # Unbuffered and reopened each time: nothing for a kill to lose or a fork to repeat.
        with self._path().open("ab", buffering=0) as file:
            try:
                while lines and self.is_for(lines[0]) and self._has_room(lines[0]):
                    rest = memoryview(lines[0].text)
                    while rest:
                        rest = rest[file.write(rest) :]
                    self._size += len(lines.popleft().text)
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(self._size)  # a full disk must not leave half a line
                raise

    def _has_room(self, line: _Line) -> bool:
        return not self._size or self._size + len(line.text) <= _output.part_size

    def _path(self) -> Path:
        return self.folder / f"{self._stem}.{self._part:04d}.jsonl"

    def _rotate(self) -> None:
        self._part, self._size = self._part + 1, 0
        self._later_parts.append(self._path())
        if len(self._later_parts) >= _PARTS:
            self._later_parts.popleft().unlink(missing_ok=True)
            guard.dropped["files"] += 1


class _FileSender(Sender):
    """What can't be written is kept, and tried again with the next export."""

    thread_name = "torch-otel-file"

    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._unwritten: deque[_Line] = deque()
        self._file: _RotatingFile | None = None
        super().__init__()

    def forked(self) -> None:
        self._unwritten, self._file = deque(), None
        super().forked()

    def send(self, batch: list[_Line]) -> bool:
        lines = self._unwritten
        lines.extend(batch)
        while lines:
            if self._file is None or not self._file.is_for(lines[0]):
                self._file = _RotatingFile(self._signal, lines[0].folder, lines[0].rank)
            try:
                self._file.take_from(lines)
            except OSError as error:
                folder = self._file.folder
                guard.warn_once(f"can't write to {folder} ({error.strerror}); we will keep trying")
                self._drop_oldest(lines)
                return False
        return True

    def trim(self) -> None:
        self._drop_oldest(self.queue)

    def _drop_oldest(self, lines: deque[_Line]) -> None:
        is_traces = self._signal == "traces"  # the newest metrics take in all the earlier ones
        room = _MOST_UNWRITTEN_BYTES if is_traces else 0
        sizes = itertools.accumulate(len(line.text) for line in reversed(lines))
        for _ in range(min(sum(size > room for size in sizes), len(lines) - 1)):
            guard.dropped["spans" if is_traces else "metric_exports"] += lines.popleft().items


def _tell_runner(folder: Path, rank: int, *, stalled: bool) -> None:
    """`torch-otel run` learns here which run is its own, whether its node has rank 0, and of stalls."""
    if notes := os.environ.get(settings.RUNNER_NOTES):
        with contextlib.suppress(OSError), open(notes, "a", encoding="utf-8") as file:
            file.write(json.dumps([str(folder), rank, stalled]) + "\n")


def _is_unexplained_stall(span: ReadableSpan) -> bool:
    return span.name == names.STALL and names.STALL_REASON not in (span.attributes or {})


def file_under(identity: Callable[[], Identity]) -> None:
    """Say which run the user's own spans and metrics are filed under."""
    global _identity
    _identity = identity


def _own_run() -> tuple[str, int]:
    identity = _identity() if _identity else None
    return (identity.run_id, identity.rank) if identity else (f"process-{os.getpid()}", 0)


class FileSpanExporter(SpanExporter):
    """Appends whole lines to this process's trace files. The caller waits half a second at most."""

    def __init__(self) -> None:
        self._sender = _FileSender("traces")

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        own = _own_run()
        by_run: dict[tuple[Any, Any], list[ReadableSpan]] = {}
        for span in other_spans.scrubbed(spans):
            found: Any = (span.attributes if other_spans.is_ours(span) else None) or {}
            run = found.get(names.RUN_ID, own[0]), found.get(names.RANK, own[1])
            by_run.setdefault(run, []).append(span)
        for run, batch in by_run.items():
            self._sender.put([_Line.of(run, otlp_json.encode_spans(batch), len(batch))])
            if any(map(_is_unexplained_stall, batch)):
                _tell_runner(run_folder(run[0]), run[1], stalled=True)
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._sender.drain(timeout_millis / 1000)

    def shutdown(self) -> None:
        self._sender.shut_down()


class FileMetricExporter(MetricExporter):
    """Appends whole lines to this process's metric files. The caller waits half a second at most."""

    def __init__(self) -> None:
        super().__init__()
        self._sender = _FileSender("metrics")

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        self._sender.put([_Line.of(_own_run(), otlp_json.encode_metrics(metrics_data), 1)])
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True  # the reader calls this after every export; `drain` is what waits

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        self._sender.shut_down()
