"""The exporters to files: a folder per run, and a set of files per process so none is shared."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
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
from torch_otel.export import filing, other_spans, otlp_json
from torch_otel.export.filing import Filing, Kind, Line, Owner
from torch_otel.export.sending import Sender
from torch_otel.export.series import Series
from torch_otel.model import names, settings
from torch_otel.model.identity import Identity
from torch_otel.process.own_threads import Slices

_MOST_OWNERS = 8
_MOST_UNWRITTEN_BYTES = 4_000_000
_identity: Callable[[], Identity] | None = None


def run_folder(run_id: str) -> Path:
    return _output.folder / folder_name(run_id)


def folder_name(run_id: str) -> str:
    """A run id is the user's text: it may hold anything, and must stay inside the folder."""
    name = re.sub(r"[^\w.-]", "_", run_id, flags=re.ASCII).lstrip(".")[:100]
    if name != run_id:
        name += "-" + hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:8]
    return name


class _Output:
    """Where this process writes. Made absolute early, since the job may change directory."""

    def __init__(self) -> None:
        self.configure(settings.load())

    def configure(self, chosen: settings.Settings) -> None:
        self.folder = Path(chosen.output_dir).expanduser().absolute()
        self.limit = chosen.output_limit * 1e6


_output = _Output()
configure = _output.configure


class _FileSender(Sender):
    """What can't be written is kept, and tried again with the next export."""

    thread_name = "torch-otel-file"

    def __init__(self) -> None:
        self._unwritten: deque[Line] = deque()
        self._files_of = functools.lru_cache(maxsize=_MOST_OWNERS)(_new_files)
        super().__init__()

    def forked(self) -> None:
        self._unwritten = deque()
        self._files_of.cache_clear()
        super().forked()

    def send(self, batch: list[Line]) -> bool:
        by_kind: dict[Kind, deque[Line]] = {}
        for line in (*self._unwritten, *batch):
            by_kind.setdefault(line.kind, deque()).append(line)
        for kind, lines in by_kind.items():
            try:
                while lines:
                    self._files_of(lines[0].owner)[kind].take_from(lines)
            except OSError as error:
                folder = run_folder(lines[0].owner.run)
                guard.warn_once(f"can't write to {folder} ({error.strerror}); we will keep trying")
        self._unwritten = deque(itertools.chain(*by_kind.values()))
        _drop_excess(self._unwritten)
        return not self._unwritten

    def trim(self) -> None:
        _drop_excess(self.queue)


def _new_files(owner: Owner) -> dict[Kind, Series]:
    folder, host = run_folder(owner.run), re.sub(r"[^\w-]", "_", socket.gethostname())
    _tell_runner(folder, owner.rank, stalled=False)
    stem = folder / f"rank{owner.rank}.{host}.{os.getpid()}-{os.urandom(3).hex()}"
    return {kind: Series(stem, kind, _output.limit) for kind in filing.KINDS}


def _drop_excess(lines: deque[Line]) -> None:
    """Traces go first, then steps, which the roll-ups still hold. The oldest go before the newest."""
    newest = {(line.owner, line.kind): line for line in lines}
    excess = sum(len(line.text) for line in lines) - _MOST_UNWRITTEN_BYTES
    order, gone = (filing.TRACES, filing.STEPS, filing.RARE), set()
    for line in sorted(
        lines, key=lambda line: order.index(line.kind) if line.kind in order else -1
    ):
        # The newest of any other kind takes in all the earlier ones.
        if excess > 0 if line.kind in order else line is not newest[line.owner, line.kind]:
            gone.add(id(line))
            excess -= len(line.text)
            what = {filing.METRICS: "metric_exports", filing.STEPS: "records"}.get(
                line.kind, "spans"
            )
            guard.dropped[what] += 0 if line.kind.is_replaced else line.items
    kept = [line for line in lines if id(line) not in gone]
    lines.clear()
    lines.extend(kept)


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


def _own_run() -> Owner:
    if identity := _identity() if _identity else None:
        return Owner(identity.run_id, identity.attempt_id, identity.rank)
    return Owner(name := f"process-{os.getpid()}", name, 0)


def _owner_of(span: ReadableSpan) -> Owner | None:
    found: Any = (span.attributes if other_spans.is_ours(span) else None) or {}
    if (run := found.get(names.RUN_ID)) is None:
        return None
    return Owner(run, found.get(names.ATTEMPT_ID, run), found.get(names.RANK, 0))


class FileSpanExporter(SpanExporter):
    """Appends whole lines to this process's trace files. The caller waits half a second at most."""

    def __init__(self) -> None:
        self._sender = _FileSender()
        self._filing = functools.lru_cache(maxsize=_MOST_OWNERS)(
            lambda owner, pid: Filing(owner, _output.limit)
        )

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        own = _own_run()
        by_owner: dict[Owner, list[ReadableSpan]] = {}
        for span in other_spans.scrubbed(spans):
            by_owner.setdefault(_owner_of(span) or own, []).append(span)
        for owner, batch in by_owner.items():
            lines, slices = [], Slices()
            for line in self._filing(owner, os.getpid()).lines(otlp_json.encode_spans(batch)):
                lines.append(line)
                slices.rest_if_due()
            self._sender.put(lines)
            if any(map(_is_unexplained_stall, batch)):
                _tell_runner(run_folder(owner.run), owner.rank, stalled=True)
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._sender.drain(timeout_millis / 1000)

    def shutdown(self) -> None:
        self._sender.shut_down()


class FileMetricExporter(MetricExporter):
    """Appends whole lines to this process's metric files. The caller waits half a second at most."""

    def __init__(self) -> None:
        super().__init__()
        self._sender = _FileSender()

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        self._sender.put(
            [Line.of(_own_run(), filing.METRICS, otlp_json.encode_metrics(metrics_data), 1)]
        )
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True  # the reader calls this after every export; `drain` is what waits

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        self._sender.shut_down()
