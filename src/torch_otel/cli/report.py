"""`torch-otel report`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path

from torch_otel.cli import reading
from torch_otel.report.collected import kept_spans
from torch_otel.report.collected.run import Wanted, window
from torch_otel.report.errors import InputError, naming_wrong_types
from torch_otel.report.facts import Analysis
from torch_otel.report.present import page, perfetto, summary, terminal
from torch_otel.report.sources.attempts import Loaded

_TRACE_BEGINS = '{"traceEvents":['


def report(arguments: argparse.Namespace) -> int:
    html, trace = reading.page_path(arguments.html), _trace_path(arguments.perfetto)
    if html and trace and html.absolute() == trace.absolute():
        raise InputError(f"{html}: --html and --perfetto need a file each")
    with reading.without_collections():
        listed = reading.given_sources(arguments)
        loaded = reading.load(
            arguments, listed, arguments.run, Wanted(window(*arguments.steps), bool(trace))
        )
        analysis, summarized = show(loaded, as_json=arguments.json, whole=arguments.all, html=html)
        if trace:
            _save_trace(trace, analysis)
    shown = {each["kind"] for each in summarized["findings"]}
    shown |= {kind for each in summarized["bottlenecks"] for kind in ("bottleneck", each["cause"])}
    shown |= {kind for each in summarized["correctness"] for kind in ("correctness", each["cause"])}
    if failing := shown if "any" in arguments.fail_on else shown.intersection(arguments.fail_on):
        print(f"torch-otel: --fail-on: the run shows {', '.join(sorted(failing))}", file=sys.stderr)
    return int(bool(failing))


def show(
    loaded: Loaded, *, as_json: bool = False, whole: bool = False, html: Path | None = None
) -> tuple[Analysis, summary.Json]:
    with naming_wrong_types(loaded.run.run_id):
        analysis = Analysis(loaded.run)
        summarized = summary.summarize(analysis, loaded)
        if as_json:
            printed = json.dumps(summarized, indent=2) + "\n"
        else:
            printed = terminal.render(summarized, reading.terminal(), whole=whole)
        drawn = page.render(summarized, analysis) if html else ""
    reading.write(printed)
    if html:
        reading.save_page(html, drawn)
    return analysis, summarized


def _trace_path(given: str | None) -> Path | None:
    """`--perfetto run.jsonl` must not overwrite the run. An earlier trace may go."""
    path = Path(given) if given else None
    if path and reading.holds_data(path):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if file.read(len(_TRACE_BEGINS)) != _TRACE_BEGINS.encode():
                raise InputError(f"{path}: --perfetto would overwrite a file that is not a trace")
    return path


def _save_trace(path: Path, analysis: Analysis) -> None:
    kept = analysis.run.kept
    if not kept:
        raise InputError(f"run {analysis.run.run_id} has no traced step to write to {path}")
    with naming_wrong_types(analysis.run.run_id):
        events = ",\n".join(json.dumps(e, separators=(",", ":")) for e in perfetto.events(analysis))
    reading.save(path, (_TRACE_BEGINS, "\n", events, '\n],"displayTimeUnit":"ms"}\n'), "trace")
    print(f"\nThe traced steps, for https://ui.perfetto.dev: {path}", file=sys.stderr)
    if kept.first_left_out is not None:
        limit = f"{kept_spans.MOST_SPANS:,} spans"
        print(
            f"It ends before step {kept.first_left_out}, at its limit of {limit}.", file=sys.stderr
        )
