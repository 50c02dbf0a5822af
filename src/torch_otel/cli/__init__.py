"""The `torch-otel` command."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence

from torch_otel.cli import doctor, report, run
from torch_otel.report import words
from torch_otel.report.errors import InputError
from torch_otel.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.action(arguments)
        sys.stdout.flush()
    except InputError as error:
        print(f"torch-otel: {words.printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `torch-otel report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-otel", description="See why a distributed PyTorch job is slow or stuck."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str, action: object) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=words.sentence(summary) + ".")
        added.set_defaults(action=action)
        return added

    running = command("run", "run a job with file export, then report on it", run.run)
    demo = command("demo", "run a two-rank DDP job that has one slow rank", run.demo)
    for each in (running, demo):
        each.add_argument("--out", metavar="DIR", help="where run folders go (torch-otel-runs)")
    running.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")

    reporting = command("report", "say which rank is at fault, and where time went", report.report)
    reporting.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a folder (torch-otel-runs), an OTLP JSON file or a Jaeger URL",
    )
    reporting.add_argument("--json", action="store_true", help="print one JSON object")
    reporting.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    reporting.add_argument("--run", metavar="ID", help="a run or attempt id (the newest)")
    reporting.add_argument(
        "--header",
        type=_header,
        action="append",
        default=[],
        metavar='"NAME: VALUE"',
        help="for Jaeger",
    )
    reporting.add_argument(
        "--lookback",
        type=_days,
        default=7.0,
        metavar="DAYS",
        help="how far back to search Jaeger (7)",
    )
    command("doctor", "check versions, patch points and the endpoint", doctor.doctor)
    return parser


def _header(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*([ -~]*)", text, re.ASCII)):
        raise argparse.ArgumentTypeError('a header is "Name: value", in ASCII on one line')
    return found[1], found[2].strip()


def _days(text: str) -> float:
    try:
        if 0 < (days := float(text)) < math.inf:
            return min(days, 36_500)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days above 0")
