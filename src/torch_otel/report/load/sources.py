"""Finds the run to report on, in a folder, a file or Jaeger."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from torch_otel.model import names
from torch_otel.report.errors import InputError
from torch_otel.report.load import files
from torch_otel.report.load.attempts import CLOCK_SKEW_NS, Attempts, Loaded
from torch_otel.report.load.jaeger import Jaeger

DEFAULT_LOOKBACK_S = 7 * 86_400.0


def load(
    source: str,
    wanted: str | None = None,
    headers: dict[str, str] | None = None,
    lookback_s: float = DEFAULT_LOOKBACK_S,
    on_progress: files.OnProgress = lambda done, total: None,
) -> Loaded:
    """The run or attempt whose id is `wanted`, or else the newest. Raises `InputError`."""
    if re.match(r"https?://", source, re.IGNORECASE):
        return _from_jaeger(Jaeger(source, headers or {}, lookback_s), wanted)
    path = Path(source).expanduser()
    try:
        if not path.exists():
            hint = "; a Jaeger URL starts with http://" if re.search(r":\d+", source) else ""
            raise InputError(f"{source}: no such file or folder{hint}")
        return files.load([path], wanted, on_progress)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None


def _from_jaeger(jaeger: Jaeger, wanted: str | None) -> Loaded:
    if jaeger.trace_id and wanted is None:
        found = jaeger.trace(jaeger.trace_id)
        if not found:
            raise InputError(f"{jaeger.url}: no trace {jaeger.trace_id} of torch-otel's")
        wanted = Attempts(None).note(found[0])[1]
    runs, services = Attempts(wanted), jaeger.services()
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
    if not runs.starts:
        raise InputError(
            f"{jaeger.url}: no traces of torch-otel's; for an old run, raise --lookback"
        )
    return runs.loaded(jaeger.url, jaeger.notes)
