"""The `torch-otel` command."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Sequence

from torch_otel.cli import compare, demo, doctor, profile, report, run, runs, serve, watch
from torch_otel.model import ranks, settings
from torch_otel.report import detectors, words
from torch_otel.report.detectors import correctness
from torch_otel.report.errors import InputError
from torch_otel.version import __version__

_SOURCE = "a folder, an OTLP JSON file or a Jaeger URL"
_RUN = "a run or attempt id, or the start of one (the newest)"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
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


def _parse(given: list[str]) -> argparse.Namespace:
    """argparse never sees a job's words after `--`, since it takes some for abbreviations of ours."""
    if given[:1] != ["run"] or "--" not in given:
        return _parser().parse_args(given)
    dashes = given.index("--")
    arguments = _parser().parse_args(given[:dashes])
    # In `run python train.py -- more`, the dashes are the job's.
    arguments.command += given[dashes:] if arguments.command else given[dashes + 1 :]
    return arguments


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
    showing = command("demo", "run a small job that has a known problem", demo.demo)
    showing.add_argument(
        "case", nargs="?", choices=demo.CASES, default="straggler", help="(straggler)"
    )
    showing.add_argument("--list", action="store_true", help="say what each case is")
    for each in (running, showing):
        each.add_argument("--out", metavar="DIR", help="where run folders go (torch-otel-runs)")
    serving = command(
        "serve", "judge the runs that come over OTLP, and export findings", serve.serve
    )
    serving.add_argument(
        "--host", default="127.0.0.1", help=f"any but loopback needs a token in {serve.TOKEN}"
    )
    serving.add_argument(
        "--port", type=_port, default=4319, help="for OTLP over HTTP, and the pages (4319)"
    )
    serving.add_argument("--grpc-port", type=_port, metavar="PORT", help="also take OTLP over gRPC")
    serving.add_argument("--out", metavar="DIR", help="where run folders go (torch-otel-runs)")
    for name, kind, about in (
        ("--max-runs", _count, "under way at once (256)"),
        ("--max-ranks", _count, "under way at once, in all runs (4096)"),
        ("--rank-megabytes", _amount, "of files for each rank (16)"),
        ("--disk-gigabytes", _amount, "of files in all; the oldest runs go first (50)"),
        ("--keep-days", _amount, "after a run's last news (14)"),
    ):
        serving.add_argument(name, type=kind, metavar="N", help=about)
    for each in (running, serving):
        each.add_argument(
            "--on-finding",
            metavar="COMMAND",
            help="run it when a finding opens, with its JSON as input",
        )
    running.add_argument(
        "--stop-hung-after",
        type=_amount,
        metavar="SECONDS",
        help="then stop the job, and exit with 124",
    )
    running.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="the job, as typed"
    )

    reporting = command("report", "say which rank is at fault, and where time went", report.report)
    comparing = command(
        "compare", "say how much slower or faster a run is, and why", compare.compare
    )
    watching = command("watch", "show a running job's ranks, budget and verdict", watch.watch)
    listing = command(
        "runs", "list runs, the most wasteful first, and the hosts at fault", runs.runs
    )
    for each in (reporting, watching, listing):
        each.add_argument(
            "sources", nargs="*", metavar="SOURCE", help=f"{_SOURCE} (torch-otel-runs)"
        )
    profiling = command("profile", "have a running job profile its next steps", profile.profile)
    profiling.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a folder, or the URL of serve (torch-otel-runs)",
    )
    profiling.add_argument("--ranks", type=_ranks, metavar="R", help="such as 0,4-7 (all)")
    profiling.add_argument("--steps", type=_few_steps, default=3, metavar="N", help="how many (3)")
    for each in (reporting, watching, profiling):
        each.add_argument("--run", metavar="ID", help=_RUN)
    for side in ("baseline", "candidate"):
        comparing.add_argument(side, metavar=side.upper(), help=_SOURCE)
        comparing.add_argument(f"--{side}-run", metavar="ID", help=_RUN)
    for each in (reporting, comparing, listing, profiling):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    for each in (reporting, comparing):
        each.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    reporting.add_argument(
        "--steps",
        type=_steps,
        default=(None, None),
        metavar="FIRST:LAST",
        help="judge these steps alone",
    )
    reporting.add_argument(
        "--fail-on",
        type=_kinds,
        action="extend",
        default=[],
        metavar="KIND[,KIND...]",
        help="exit with 1 if one shows, or with `any`",
    )
    reporting.add_argument("--all", action="store_true", help="print every finding, rank and call")
    reporting.add_argument(
        "--perfetto", metavar="FILE", help="also write the traced steps for Perfetto"
    )
    comparing.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if the candidate is slower by more than this",
    )
    watching.add_argument("--once", action="store_true", help="print one screen and exit")
    for each in (reporting, comparing, watching, listing):
        each.add_argument(
            "--header",
            type=_header,
            action="append",
            default=[],
            metavar='"NAME: VALUE"',
            help="for Jaeger",
        )
        each.add_argument(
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


def _kinds(text: str) -> list[str]:
    known, given = (
        ("any", *detectors.KINDS, *detectors.CAUSES, *correctness.CAUSES),
        text.lower().replace(",", " ").split(),
    )
    if not given or not set(given) <= set(known):
        raise argparse.ArgumentTypeError(f"{text!r} is not among: {', '.join(known)}")
    return given


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (amount := float(text)) < math.inf:
            return amount
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _count(text: str) -> int:
    if (amount := _amount(text)) != int(amount):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(amount)


def _few_steps(text: str) -> int:
    if (count := _count(text)) > settings.MOST_PROFILED_STEPS:
        raise argparse.ArgumentTypeError(
            f"a profile has {settings.MOST_PROFILED_STEPS} steps at most"
        )
    return count


def _ranks(text: str) -> list[int]:
    with contextlib.suppress(ValueError):
        if listed := sorted(ranks.unpack(",".join(text.replace(",", " ").split()))):
            return listed
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks, such as 0,4-7")


def _port(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def _steps(text: str) -> tuple[int | None, int | None]:
    if found := re.fullmatch(r"\s*(\d{1,18})?\s*:\s*(\d{1,18})?\s*", text, re.ASCII):
        first, last = (None if each is None else int(each) for each in found.groups())
        if first is None or last is None or first <= last:
            return first, last
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a range of steps, such as 100:200, 100: or :200"
    )


def _days(text: str) -> float:
    try:
        if 0 < (days := float(text)) < math.inf:
            return min(days, 36_500)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days above 0")


def _percent(text: str) -> float:
    try:
        if 0 <= (percent := float(text.strip().removesuffix("%"))) < math.inf:
            return percent
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage, such as 5 or 2.5%")
