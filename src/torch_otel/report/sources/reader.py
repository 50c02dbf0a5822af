"""Finds the run to report on, in folders, files or Jaeger."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch_otel.model import names
from torch_otel.report.collected.run import EVERY_STEP, Wanted
from torch_otel.report.errors import InputError
from torch_otel.report.sources import other_tools
from torch_otel.report.sources.attempts import CLOCK_SKEW_NS, Attempts, Loaded
from torch_otel.report.sources.files import Files, OnProgress
from torch_otel.report.sources.growing_files import GrowingFiles
from torch_otel.report.sources.jaeger import Jaeger

DEFAULT_LOOKBACK_S = 7 * 86_400.0
_ARRIVES_WITHIN_NS = 20 * 10**9
"""A span may pass through a few batching exporters on its way to Jaeger."""


def load(
    sources: str | Sequence[str],
    wanted: str | None = None,
    headers: Mapping[str, str] | None = None,
    lookback_s: float = DEFAULT_LOOKBACK_S,
    on_progress: OnProgress = lambda done, total: None,
    *,
    keeping: Wanted = Wanted(),  # noqa: B008
) -> Loaded:
    """The run or attempt whose id begins with `wanted`, or else the newest. Raises `InputError`."""
    listed = [sources] if isinstance(sources, str) else sources
    if not any(map(is_url, listed)) and (
        found := other_tools.load(list(map(_existing, listed)), ", ".join(listed))
    ):
        if wanted or keeping.steps != EVERY_STEP:
            raise InputError("--run and --steps don't apply to dumps or a profiler's traces")
        return found
    reader = Reader(listed, wanted, headers or {}, lookback_s, keeping=keeping)
    reader.read(on_progress)
    return reader.loaded()


class Reader:
    """Puts the spans of all its sources together. If it is `live`, each `read` adds what is new."""

    def __init__(
        self,
        sources: Sequence[str],
        wanted: str | None,
        headers: Mapping[str, str],
        lookback_s: float,
        *,
        live: bool = False,
        keeping: Wanted = Wanted(),  # noqa: B008
    ) -> None:
        urls = list(filter(is_url, sources))
        self._jaegers = [Jaeger(url, dict(headers), lookback_s) for url in urls]
        self._paths = [_existing(each) for each in sources if each not in urls]
        self._name = ", ".join([*map(str, self._paths), *(each.url for each in self._jaegers)])
        if wanted is None:
            wanted = next((_attempt_of_trace(j) for j in self._jaegers if j.trace_id), None)
        self.runs, self._notes = Attempts(wanted, keeping), list[str]()
        self._files = (GrowingFiles if live else Files)(self._paths, self.runs, self._notes)
        self._has_read = False

    def read(self, on_progress: OnProgress = lambda done, total: None) -> None:
        since = self._news_since() if self._has_read else None
        try:
            self._files.read(on_progress)
        except OSError as error:
            raise InputError(f"{error.filename or self._name}: {error.strerror}") from None
        for jaeger in self._jaegers:
            jaeger.begin_reading()
            if since is None:
                _search(jaeger, self.runs)
            else:
                for service in jaeger.services():
                    self.runs.add_all(jaeger.search(service, None, since), jaeger.url)
        self.runs.settle(self._name)
        self._has_read = True

    def loaded(self) -> Loaded:
        notes = [*self._notes, *(note for jaeger in self._jaegers for note in jaeger.notes)]
        alone = len(self._paths) + len(self._jaegers) == 1
        if not (alone and self.runs.starts):
            notes += [
                f"{folder}: no .jsonl or .json files of traces in this folder"
                for folder in self._files.empty_folders()
            ]
        if not self.runs.starts and not self._paths:
            raise InputError(
                f"{self._name}: no traces of torch-otel's; for an old run, raise --lookback"
            )
        return self.runs.loaded(self._name, notes)

    def _news_since(self) -> int | None:
        """No span that is still to come began before this. It is by the job's clocks, and not ours."""
        if (run := self.runs.best()) is None:
            return None
        working = [rank.went_on_at for rank in run.ranks.values() if not rank.has_ended]
        slowest = max(min(working, default=run.end), max(working, default=0) - CLOCK_SKEW_NS)
        set_back = min((rank.clock_shift for rank in run.ranks.values()), default=0)
        return max(slowest, run.start) + set_back - _ARRIVES_WITHIN_NS


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def _existing(source: str) -> Path:
    path = Path(os.path.expanduser(source))  # `Path`'s own raises for an unknown user
    try:
        if source and path.exists():
            return path
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    hint = "; a Jaeger URL starts with http://" if re.search(r":\d+", source) else ""
    raise InputError(f"{source or repr(source)}: no such file or folder{hint}")


def _attempt_of_trace(jaeger: Jaeger) -> str:
    if not (found := jaeger.trace(str(jaeger.trace_id))):
        raise InputError(f"{jaeger.url}: no trace {jaeger.trace_id} of torch-otel's")
    return Attempts(None).note(found[0])[1]


def _search(jaeger: Jaeger, runs: Attempts) -> None:
    services = jaeger.services()
    # Set-up traces list the runs cheaply. Where they have expired, everything is read.
    home = {
        runs.note(span): service
        for service in services
        for span in jaeger.search(service, names.SETUP, jaeger.earliest)
    }

    def searches() -> Iterator[tuple[list[str], int]]:
        for key in sorted(filter(runs.wants, home), key=runs.starts.__getitem__, reverse=True):
            yield [home[key]], runs.starts[key] - CLOCK_SKEW_NS
        yield services, jaeger.earliest

    for chosen, since in searches():
        for service in chosen:
            runs.add_all(jaeger.search(service, None, since), jaeger.url)
        if runs.settled():
            break
