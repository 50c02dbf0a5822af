"""`torch-otel profile`."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
import time
import urllib.error
import urllib.request
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from torch_otel.cli import reading, serve
from torch_otel.model import profile_request, settings
from torch_otel.model.profile_request import Request
from torch_otel.report import words
from torch_otel.report.errors import InputError, naming_wrong_types
from torch_otel.report.present import blocks, summary, tables
from torch_otel.report.present.summary import Json
from torch_otel.report.sources import reader
from torch_otel.report.sources.reader import Reader

_HEARD_WITHIN_S = 2.5
_PATIENCE_S, _PATIENCE_STEPS = 45.0, 10
"""For the ranks to answer, beyond the steps that were asked for."""


class _Folder:
    def __init__(self, source: str, run: str | None) -> None:
        self._reader, self._source = Reader([source], run, {}, 0, live=True), source
        self._written: set[Path] = set()

    def look(self) -> Json:
        self._reader.read()
        loaded = self._reader.loaded()
        with naming_wrong_types(loaded.run.run_id):
            return summary.for_profiling(loaded)

    def ask(self, request: Request, run_id: str) -> None:
        from torch_otel.export.files import folder_name  # it needs the SDK, and `report` doesn't

        name, source = folder_name(run_id), Path(os.path.expanduser(self._source)).absolute()
        found = [p for p in (source, source.parent, *source.rglob(name)) if p.name == name]
        if not found:
            raise InputError(f"{source}: the job's own folder, {name}, is not in here")
        for path in (folder / profile_request.FILE for folder in found):
            try:
                self._written.add(path)
                path.write_bytes(request.as_json())
            except OSError as error:
                raise InputError(f"{path}: can't write the request: {error.strerror}") from None

    def withdraw(self) -> None:
        for path in self._written:
            with contextlib.suppress(OSError):
                path.unlink()


class _Server:
    def __init__(self, url: str, run: str | None) -> None:
        base, _, in_path = url.partition("/runs/")
        self._base, self._run = base.rstrip("/"), run or in_path

    def look(self) -> Json:
        found = self._call(f"/status?{urlencode({'run': self._run})}")
        self._run = found["run_id"]
        return found

    def ask(self, request: Request, run_id: str) -> None:
        self._call("", request.as_json())

    def withdraw(self) -> None:
        """The server forgets it within a minute."""

    def _call(self, rest: str, body: bytes | None = None) -> Json:
        named = urlsplit(self._base).netloc.rpartition("@")[2]
        request = urllib.request.Request(self._base + profile_request.PATH + rest, body)
        request.add_header("Content-Type", "application/json")
        if token := os.environ.get(serve.TOKEN, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                if response.headers.get("Torch-Otel"):
                    return dict(json.load(response))
        except urllib.error.HTTPError as error:
            with error, contextlib.suppress(ValueError, KeyError, TypeError):
                raise InputError(f"{named}: {json.load(error)['message']}") from None
        except (OSError, ValueError) as error:
            raise InputError(f"{named}: {getattr(error, 'reason', error)}") from None
        raise InputError(
            f"{named} is not torch-otel serve. Jaeger can't pass a request on to a job"
        )


def profile(arguments: argparse.Namespace) -> int:
    source = arguments.source or settings.load().output_dir
    is_url = reader.is_url(source)
    job = _Server(source, arguments.run) if is_url else _Folder(source, arguments.run)
    status = job.look()
    request = _request(status, arguments.ranks, arguments.steps)
    try:
        job.ask(request, status["run_id"])
        print(
            f"torch-otel: asked for {words.count(request.steps, 'step')}; waiting.", file=sys.stderr
        )
        found = _result(job, request, status)
    finally:
        job.withdraw()
    if arguments.json:
        reading.write(json.dumps(found, indent=2) + "\n")
    else:
        shown = [block for each in tables.profile(found) for block in blocks.tabulate(each, None)]
        rank, trace = next(iter(found["traces"].items()))
        shown += blocks.text(""), blocks.text(f"Rank {rank}'s whole trace, for Perfetto: {trace}")
        reading.write(blocks.join(shown, reading.terminal()).lstrip("\n"))
    return 0


def _request(status: Json, ranks: list[int] | None, steps: int) -> Request:
    if status["why_not"]:
        raise InputError(f"run {status['run_id']} can't be profiled: {status['why_not']}")
    if beyond := [rank for rank in ranks or () if rank >= status["world_size"]]:
        raise InputError(f"run {status['run_id']} has no {words.rank_list(beyond)}")
    # So that all ranks begin together, it names a step that none will have passed when it hears.
    unseen = min(max(time.time() - status["last_seen"], 0), 2 * _HEARD_WITHIN_S) + _HEARD_WITHIN_S
    ahead = math.ceil(unseen / status["step_time"]) if status["step_time"] else 3
    return Request(
        time.time_ns() // 10**6, status["attempt_id"], status["steps"] + ahead, steps, ranks
    )


def _result(job: _Folder | _Server, request: Request, status: Json) -> Json:
    wanted, answers = set(request.ranks or status["ranks"]), dict[int, str | None]()
    patience = _PATIENCE_S + (status["step_time"] or 1) * (2 * request.steps + _PATIENCE_STEPS)
    deadline = time.monotonic() + patience
    while wanted - answers.keys() and not status["why_not"] and time.monotonic() < deadline:
        time.sleep(1)
        status = job.look()
        answers = {e["rank"]: e["refusal"] for e in status["answers"] if e["id"] == request.id}
    silence = status["why_not"] or (
        f"no answer came in {words.duration(patience)}. The job may be stuck or gone. "
        f"If it sends through a Collector, it needs {settings.PREFIX}SERVE_URL"
    )
    failed = defaultdict(list)
    for rank in wanted:
        if why := answers.get(rank, silence):
            failed[why].append(rank)
    said = "; ".join(f"no profile from {words.rank_list(n)}: {why}" for why, n in failed.items())
    if None not in answers.values():
        raise InputError(said)
    if said:
        print(f"torch-otel: {words.printable(said)}", file=sys.stderr)
    return dict(status["profile"])
