"""`torch-otel run` and `torch-otel demo`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import FrameType

from torch_otel.cli import report
from torch_otel.model import settings
from torch_otel.report import words
from torch_otel.report.errors import InputError
from torch_otel.report.load import sources
from torch_otel.report.render.progress import Progress

_LAUNCHER = "from opentelemetry.instrumentation.auto_instrumentation import run; run()"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_IN_JAEGER = """
To see the same in Jaeger, start it from a clone of the project, and run again:
  docker compose -f collector-config/compose.yaml up -d
  OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 torch-otel demo
Then open http://localhost:16686 and find the operation "step" of the service torch-otel-demo."""


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InputError(
            "run needs a command, as in: torch-otel run -- torchrun --nproc-per-node 2 train.py"
        )
    return _run(command, arguments.out, {"OTEL_SERVICE_NAME": _script_name(command)})


def demo(arguments: argparse.Namespace) -> int:
    print(
        "Starting two ranks. Rank 1 has a slow data loader; the report should say so.", flush=True
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    defaults = {"OTEL_SERVICE_NAME": "torch-otel-demo", "OMP_NUM_THREADS": "1"}
    defaults["PYTHONWARNINGS"] = "ignore:Failed to initialize NumPy"  # the demo needs none
    status = _run(
        [*torchrun, "-m", "opentelemetry.instrumentation.pytorch.demo"], arguments.out, defaults
    )
    if status == 0:
        print(_IN_JAEGER)
    return status


def _run(command: list[str], out: str | None, defaults: dict[str, str]) -> int:
    folder = Path(out or settings.load().output_dir).expanduser().absolute()
    for name in settings.unknown_variables():
        print(f"torch-otel: {words.printable(name)} is not a setting", file=sys.stderr)
    # Our own environment's commands, such as torchrun, are found even if it isn't activated.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    executable = shutil.which(command[0], path=path)
    if executable is None:
        hint = f"; did you mean: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such command{hint}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: can't make the output folder: {error.strerror}") from None
    if "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        defaults = {name: value for name, value in defaults.items() if name != "OTEL_SERVICE_NAME"}
    with tempfile.NamedTemporaryFile("r", prefix="torch-otel-", encoding="utf-8") as notes:
        environment = {
            "OTEL_LOGS_EXPORTER": "none",
            **defaults,
            **os.environ,
            **_exporters(),
            settings.PREFIX + "OUTPUT_DIR": str(folder),
            settings.RUNNER_NOTES: notes.name,
        }
        status = _wait([sys.executable, "-c", _LAUNCHER, executable, *command[1:]], environment)
        written = [json.loads(line) for line in notes]
    _report(written, status)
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


def _wait(command: list[str], environment: dict[str, str]) -> int:
    job = subprocess.Popen(command, env=environment)

    def pass_on(number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT or not _in_foreground():  # else the terminal has sent it too
            job.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        status = job.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    with contextlib.suppress(OSError, AttributeError), open("/dev/tty", "rb", buffering=0) as tty:
        return os.tcgetpgrp(tty.fileno()) == os.getpgrp()
    return False


def _report(written: list[tuple[str, int]], status: int) -> None:
    """On the node that has rank 0. Nothing here may change the job's exit status."""
    if not written:
        print(
            "torch-otel: nothing was recorded: no collective, step or checkpoint ran",
            file=sys.stderr,
        )
    newest_first = [Path(f) for f in dict.fromkeys(f for f, rank in reversed(written) if rank == 0)]
    try:
        for folder in newest_first:
            with Progress() as progress:
                loaded = sources.load(str(folder), on_progress=progress.update)
            if loaded.run.is_a_job or folder is newest_first[-1]:
                loaded.status = status
                loaded.others += [other.name for other in newest_first if other is not folder]
                print(flush=True)
                report.show(loaded, html=folder / "report.html")
                return
    except (InputError, OSError) as error:
        print(f"torch-otel: no report: {words.printable(str(error))}", file=sys.stderr)


def _script_name(command: list[str]) -> str:
    for before, word in itertools.pairwise(command):
        if word.endswith(".py"):
            return Path(word).stem
        if before in ("-m", "--module") and not word.startswith("torch.distributed"):
            return word
    return Path(command[0]).stem
