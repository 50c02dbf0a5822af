"""`torch-otel runs`."""

from __future__ import annotations

import argparse
import json
import sys
import time

from torch_otel.cli import reading
from torch_otel.report import words
from torch_otel.report.errors import InputError, naming_wrong_types
from torch_otel.report.facts import Analysis
from torch_otel.report.present import fleet, summary
from torch_otel.report.sources import every_run


def runs(arguments: argparse.Namespace) -> int:
    sources, problems, cards = reading.given_sources(arguments), list[str](), []
    for loaded in every_run.load(
        sources, dict(arguments.header), arguments.lookback * 86_400, problems.append
    ):
        try:
            with naming_wrong_types(loaded.run.run_id):
                report = summary.headline(Analysis(loaded.run), loaded)
            cards.append(fleet.card(report, loaded.run, time.time() - loaded.run.end / 1e9))
        except InputError as error:
            problems.append(str(error))
    if problems and not cards:
        raise InputError(problems[0])
    found = fleet.summarize(cards)
    text = fleet.render_text(found, reading.terminal()) or "No runs.\n"
    reading.write(json.dumps(found, indent=2) + "\n" if arguments.json else text)
    for problem in problems:
        print(f"torch-otel: left out: {words.printable(problem)}", file=sys.stderr)
    return 0
