"""`torch-otel compare`."""

from __future__ import annotations

import argparse
import json
import sys

from torch_otel.cli import reading
from torch_otel.report.compare.side import Side
from torch_otel.report.errors import InputError, naming_wrong_types
from torch_otel.report.present import compared
from torch_otel.report.present.summary import Json


def compare(arguments: argparse.Namespace) -> int:
    html = reading.page_path(arguments.html)
    with reading.without_collections():
        baseline = _side(arguments, arguments.baseline, arguments.baseline_run)
        candidate = _side(arguments, arguments.candidate, arguments.candidate_run)
        with naming_wrong_types(f"{baseline.run.run_id} or {candidate.run.run_id}"):
            found = compared.summarize(baseline, candidate)
            drawn = compared.render_page(found, baseline, candidate) if html else ""
    if arguments.json:
        reading.write(json.dumps(found, indent=2) + "\n")
    else:
        reading.write(compared.render_text(found, reading.terminal()))
    if html:
        reading.save_page(html, drawn)
    if (limit := arguments.fail_above) is None:
        return 0
    if what := doubt(found, limit, baseline, candidate):
        raise InputError(f"--fail-above can't judge {what}")
    if found["regressed"] and 100 * found["change"] > limit:
        print(
            f"torch-otel: {found['change']:.1%} slower is above the limit of {limit:g}%",
            file=sys.stderr,
        )
        return 1
    return 0


def doubt(found: Json, limit: float, *sides: Side) -> str | None:
    """A gate that passes for want of data is no gate."""
    if found["candidate"]["failed"]:
        return "a candidate that hung or failed"
    if any(side.run.missing_ranks for side in sides):
        return "a run with ranks missing; give a folder that holds every host's files"
    if found["interval"] is None:
        return "runs that have so few steps"
    if 100 * found["change"] > limit and compared.is_too_noisy(found):
        return f"runs this noisy, and the candidate took {found['change']:.1%} longer"
    return None


def _side(arguments: argparse.Namespace, source: str, run: str | None) -> Side:
    loaded = reading.load(arguments, [source], run)
    with naming_wrong_types(loaded.run.run_id):
        return Side(loaded, is_newest=run is None)
