"""OTLP JSON Lines files: a folder per run, and a set of files per process so none is shared."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import socket
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, MetricsData
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from torch_otel.capture import guard
from torch_otel.export import otlp_json
from torch_otel.model import names, settings
from torch_otel.model.identity import Identity

_PARTS = 8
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


class _RotatingFile:
    """At the limit the oldest part goes, but never the first, which holds the set-up."""

    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._owner: tuple[Path, int, int] | None = None

    def append(self, run: tuple[str, int], message: otlp_json.Json) -> bool:
        owner = run_folder(run[0]), run[1], os.getpid()
        if owner != self._owner:
            host = re.sub(r"[^\w-]", "_", socket.gethostname())
            self._stem = f"rank{run[1]}.{host}.{os.getpid()}-{os.urandom(3).hex()}.{self._signal}"
            self._owner, self._part, self._size = owner, 0, 0
            self._later_parts: deque[Path] = deque()
            _tell_runner(owner[0], run[1], stalled=False)
        line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
        try:
            if self._size and self._size + len(line) > _output.part_size:
                self._rotate(owner[0])
            self._write(self._path(owner[0]), line)
        except OSError as error:
            guard.warn_once(f"can't write to {owner[0]} ({error.strerror}); dropping telemetry")
            return False
        return True

    def _path(self, folder: Path) -> Path:
        return folder / f"{self._stem}.{self._part:04d}.jsonl"

    def _rotate(self, folder: Path) -> None:
        self._part, self._size = self._part + 1, 0
        self._later_parts.append(self._path(folder))
        if len(self._later_parts) >= _PARTS:
            self._later_parts.popleft().unlink(missing_ok=True)
            guard.dropped["files"] += 1

    def _write(self, path: Path, line: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered and reopened each time: nothing for a kill to lose or a fork to repeat.
        with path.open("ab", buffering=0) as file:
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(self._size)  # a full disk must not leave half a line
                raise
        self._size += len(line)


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
    """Appends whole lines to this process's trace files, on the SDK's export thread."""

    def __init__(self) -> None:
        self._file = _RotatingFile("traces")

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        own = _own_run()
        by_run: dict[tuple[Any, Any], list[ReadableSpan]] = {}
        for span in spans:
            found: Any = span.attributes or {}
            ours = span.instrumentation_scope and span.instrumentation_scope.name == names.SCOPE
            run = (found.get(names.RUN_ID, own[0]), found.get(names.RANK, own[1])) if ours else own
            by_run.setdefault(run, []).append(span)
        result = SpanExportResult.SUCCESS
        for run, batch in by_run.items():
            if not self._file.append(run, otlp_json.encode_spans(batch)):
                guard.dropped["spans"] += len(batch)
                result = SpanExportResult.FAILURE
            elif any(map(_is_unexplained_stall, batch)):
                _tell_runner(run_folder(run[0]), run[1], stalled=True)
        return result

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


class FileMetricExporter(MetricExporter):
    """Appends whole lines to this process's metric files, on the thread that collects them."""

    def __init__(self) -> None:
        super().__init__()
        self._file = _RotatingFile("metrics")

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        if self._file.append(_own_run(), otlp_json.encode_metrics(metrics_data)):
            return MetricExportResult.SUCCESS
        guard.dropped["metric_exports"] += 1
        return MetricExportResult.FAILURE

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """There is nothing to close."""
