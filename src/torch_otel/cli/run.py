"""`torch-otel run`."""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from torch_otel.capture import bounded
from torch_otel.cli import child, following
from torch_otel.cli.reporter import Reporter
from torch_otel.model import settings
from torch_otel.report import words
from torch_otel.report.errors import InputError

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_FOLDER_ANSWERS_WITHIN_S = 5.0


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command
    if not command:
        raise InputError(
            "run needs a command, as in: torch-otel run -- torchrun --nproc-per-node 2 train.py"
        )
    defaults = {"OTEL_SERVICE_NAME": _script_name(command)}
    if (limit := arguments.stop_hung_after) and not 0 < settings.load().stall_timeout <= limit:
        os.environ[settings.PREFIX + "STALL_TIMEOUT"] = str(
            min(limit, 60)
        )  # or we wouldn't hear in time
    return launch(command, arguments.out, defaults, arguments.on_finding, limit)


def launch(
    command: list[str],
    out: str | None,
    defaults: dict[str, str],
    on_finding: str | None = None,
    stop_hung_after: float | None = None,
) -> int:
    follower = following.Follower.if_needed(on_finding, stop_hung_after)
    for name in settings.unknown_variables():
        print(f"torch-otel: {words.printable(name)} is not a setting", file=sys.stderr)
    # Our own environment's commands, such as torchrun, are found even if it isn't activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    executable = shutil.which(command[0], path=path)
    if executable is None:
        hint = f"; did you mean: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such command{hint}")
    if shutil.which(command[0]) != executable:
        command = [executable, *command[1:]]
    folder = _output_folder(out)
    if "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        defaults = {name: value for name, value in defaults.items() if name != "OTEL_SERVICE_NAME"}
    with tempfile.TemporaryDirectory(prefix="torch-otel-") as scratch:
        notes = Path(scratch, "notes")
        environment = {
            "OTEL_LOGS_EXPORTER": "none",
            **_protocols(),
            **defaults,
            **os.environ,
            **_exporters(),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.getenv("PYTHONPATH")])),
            settings.PREFIX + "OUTPUT_DIR": str(folder),
            settings.RUNNER_NOTES: str(notes),
        }
        reporter = Reporter(notes, follower)
        status = child.run(command, environment, Path(scratch), reporter.watch)
        reporter.finish(status)
    return status


def _exporters() -> dict[str, str]:
    """Files always, and whatever the stock settings ask for besides."""
    from torch_otel.export import sdk

    return {
        f"OTEL_{signal_name.upper()}_EXPORTER": ",".join(
            dict.fromkeys([sdk.FILE, *sdk.exporter_names(signal_name)])
        )
        for signal_name in ("traces", "metrics")
    }


def _protocols() -> dict[str, str]:
    """Or the SDK's set-up would choose gRPC, whatever the endpoint."""
    from torch_otel.export import otlp

    return {
        f"OTEL_EXPORTER_OTLP_{signal_name.upper()}_PROTOCOL": otlp.protocol(signal_name)
        for signal_name in ("traces", "metrics")
        if otlp.endpoint(signal_name)
    }


def _output_folder(chosen: str | None) -> Path:
    """One that was asked for by name must work. Otherwise the job matters more than where we write."""
    folder = Path(chosen or settings.load().output_dir).expanduser().absolute()

    def try_it() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()

    trying = bounded.within(_FOLDER_ANSWERS_WITHIN_S, try_it)
    error = trying.exception() if trying.done() else TimeoutError(0, "it doesn't answer")
    if error is None:
        return folder
    problem = f"{folder}: can't make the output folder: {getattr(error, 'strerror', error)}"
    if chosen and not (trying.done() and folder.is_dir()):
        raise InputError(problem)
    folder = Path(tempfile.mkdtemp(prefix="torch-otel-runs-"))
    print(f"torch-otel: {words.printable(f'{problem}; writing to {folder}')}", file=sys.stderr)
    return folder


def _script_name(command: list[str]) -> str:
    for before, word in itertools.pairwise(command):
        if word.endswith(".py"):
            return Path(word).stem
        if before in ("-m", "--module") and not word.startswith("torch.distributed"):
            return word
    return Path(command[0]).stem
