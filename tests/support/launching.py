"""Starts real jobs."""

import contextlib
import functools
import io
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

from tests.support import forking
from tests.support.telemetry import Telemetry

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "jobs"
FORKED_TORCHRUN = Path(__file__).with_name("forked_torchrun.py")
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


def eventually(condition, seconds=240):
    """The limit is only there to end a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.25)
    return result


class Outcome:
    """A job's log and output folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.out, self.log = self.folder / "out", self.folder / "log"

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
        return Telemetry.read(self.out / (run or "."), run)

    @functools.cached_property
    def telemetry(self):
        return self.read()


class Job(Outcome):
    """Processes that write to one log and one output folder. Leaving the block kills them."""

    def __init__(self, folder):
        super().__init__(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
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

    def launch(self, script, *arguments, ranks=2, options=(), forked=True, **settings):
        """Under torchrun, which takes `options`. `forked=False` is as for `ranks`."""
        command, *words = *torchrun(ranks), *options, JOBS / script, *arguments
        if forked:
            return self.fork(FORKED_TORCHRUN, *words, **TO_FILES | settings)
        return self.start(LAUNCHER, command, *words, **TO_FILES | settings)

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

    def signal(self, number):
        for process in self.processes:
            process.send_signal(number)
        return self

    def wait(self, *, succeeds=True, faults=False, seconds=400):
        try:
            self.statuses = [process.wait(seconds) for process in self.processes]
        finally:
            self.kill()
        assert not succeeds or not any(self.statuses), f"{self.statuses}\n{self.output}"
        assert faults or "torch-otel: fault" not in self.output, self.output
        return self

    def kill(self):
        running = [process for process in self.processes if process.poll() is None]
        # torchrun puts each rank in a session of its own.
        pids = [pid for process in running for pid in (*_descendants(process.pid), process.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # or one would tell of another's death
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        for process in running:
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def _descendants(pid):
    listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [each for child in map(int, listed.split()) for each in (*_descendants(child), child)]


def command(*arguments, **settings):
    words = [str(word) for word in (TORCH_OTEL, *arguments)]
    return subprocess.run(
        words, env=environment(**settings), capture_output=True, text=True, timeout=400
    )


def in_process(*arguments):
    """As `command`, for one that only reads."""
    from torch_otel import cli

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = cli.main([str(word) for word in arguments])
        except SystemExit as refusal:
            status = refusal.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def report(source, *arguments):
    result = in_process("report", "--json", *arguments, source)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def verdicts(source, *arguments):
    return [(f["kind"], f["ranks"], f["cause"]) for f in report(source, *arguments)["findings"]]
