"""Starts real jobs."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from tests.support import forking, programs
from tests.support.telemetry import Telemetry

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "jobs"
SCRIPTS = Path(sysconfig.get_path("scripts"))
LAUNCHER = SCRIPTS / "opentelemetry-instrument"
TORCH_OTEL = SCRIPTS / "torch-otel"


def torchrun(ranks=2):
    return [
        SCRIPTS / "torchrun",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        ranks,
    ]


def environment(out=None, **settings):
    """Lower-case keywords are our settings. Upper-case ones are variables as they stand."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "PYTEST_"))}
    variables.update(OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1", CUDA_VISIBLE_DEVICES="")
    variables["PATH"] = f"{SCRIPTS}{os.pathsep}{variables['PATH']}"
    if sys.platform == "linux":
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    if out is not None:
        settings["output_dir"] = out
    for name, value in settings.items():
        variables[name if name.isupper() else f"OTEL_PYTHON_TORCH_{name.upper()}"] = str(value)
    return variables


TO_FILES = {
    "OTEL_TRACES_EXPORTER": "torch_otel_file",
    "OTEL_METRICS_EXPORTER": "torch_otel_file",
    "OTEL_LOGS_EXPORTER": "none",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


class Job:
    """Processes that write to one log and one output folder. Leaving the block kills them."""

    def __init__(self, folder):
        programs.skip_if_quick()
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.out, self.log = self.folder / "out", self.folder / "log"
        self.processes = []

    def start(self, *command, **settings):
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                env=environment(self.out, **settings),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return self

    def launch(self, script, *arguments, ranks=2, **settings):
        """Through the real launcher and torchrun."""
        return self.start(
            LAUNCHER, *torchrun(ranks), JOBS / script, *arguments, **TO_FILES | settings
        )

    def fork(self, *arguments, instrument=False, **settings):
        """As `start(sys.executable, *arguments)`, but torch is already imported: see forking.py."""
        process = forking.fork(
            arguments,
            environment=environment(self.out, **settings),
            cwd=self.folder,
            log=self.log,
            instrument=instrument,
        )
        self.log.touch()
        self.processes.append(process)
        return self

    def ranks(self, script, *arguments, ranks=2, launcher=True, forked=True, **settings):
        """A process per rank with no agent, as under Slurm. With `launcher=False` they run bare.

        Ranks are forked, and call `instrument()` in place of the launcher. A test about launching,
        start-up or exit passes `forked=False`, for new processes under the real launcher.
        """
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
        shared = world | (TO_FILES if launcher else {}) | settings
        for rank in range(ranks):
            variables = {"RANK": rank, "LOCAL_RANK": rank} | shared
            if "NCCL_HOSTID" in shared:  # ranks may share a GPU only if they seem to be hosts apart
                variables["NCCL_HOSTID"] += str(rank)
            if forked:
                self.fork(JOBS / script, *arguments, instrument=launcher, **variables)
            else:
                python = [LAUNCHER] * launcher + [sys.executable]
                self.start(*python, JOBS / script, *arguments, **variables)
        return self

    def wait(self, *, succeeds=True, faults=False, seconds=180):
        try:
            self.statuses = [process.wait(seconds) for process in self.processes]
        finally:
            self.kill()
        assert not succeeds or not any(self.statuses), f"{self.statuses}\n{self.output}"
        assert faults or "torch-otel: fault" not in self.output, self.output
        return self

    def kill(self):
        for process in self.processes:
            if process.poll() is None:
                # torchrun puts each rank in a session of its own.
                for pid in [*_descendants(process.pid), process.pid]:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def digests(self):
        found = sorted(re.findall(r"digest rank=\d+ \w+", self.output))
        assert found, self.output
        return found

    def results(self, key):
        """What the ranks printed with `tell`, in the order of ranks."""
        told = (json.loads(line) for line in re.findall(r"TOLD (.*)", self.output))
        return [value for _, name, value in sorted(told, key=lambda t: t[0]) if name == key]

    def read(self, run=None):
        telemetry = Telemetry.read(self.out / (run or "."))
        telemetry.points = [
            p for p in telemetry.points if run in (None, p.attributes.get("pytorch.run.id"))
        ]
        return telemetry

    @functools.cached_property
    def telemetry(self):
        return self.read()


def _descendants(pid):
    listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [each for child in map(int, listed.split()) for each in (*_descendants(child), child)]


def command(*arguments, **settings):
    if arguments[:1] != ("report",):  # which only reads
        programs.skip_if_quick()
    words = [str(word) for word in (TORCH_OTEL, *arguments)]
    return subprocess.run(
        words, env=environment(**settings), capture_output=True, text=True, timeout=120
    )


def report(source, *arguments):
    result = command("report", "--json", *arguments, source)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def verdicts(source, *arguments):
    return [(f["kind"], f["ranks"], f["cause"]) for f in report(source, *arguments)["findings"]]
