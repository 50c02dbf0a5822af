"""A forked script can't tell that it is one, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launching import ROOT, Job, eventually

ENDINGS = {
    "nothing": "",
    "status": "sys.exit(7)",
    "message": "sys.exit('no good')",
    "exception": "1 / 0",
    # Importing torch._dynamo changes the status that an uncaught KeyboardInterrupt leaves.
    "interrupt": "import torch._dynamo; signal.raise_signal(signal.SIGINT)",
    "terminate": "signal.raise_signal(signal.SIGTERM)",
    "thread": "threading.Timer(0.2, print, ['thread']).start()",
}
SCRIPT = """\
import atexit, os, signal, sys, tempfile, threading
signal.signal(signal.SIGINT, signal.default_int_handler) if sys.argv[1] == "new" else None
print(__name__, __file__, __spec__, sys.modules["__main__"].__dict__ is globals())
print(sys.argv[0], sys.argv[2:], sys.path, os.listdir(), os.getsid(0) == os.getpid())
print(os.environ["CHOSEN"], tempfile.gettempdir(), repr(sys.stdin.read()), file=sys.stderr)
atexit.register(print, "atexit")
"""


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_fork_prints_and_exits_as_a_new_process_does(job, tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT + ENDINGS[ending])
    variables = {"CHOSEN": ending, "TMPDIR": tmp_path}
    new = Job(tmp_path / "new").start(sys.executable, script, "new", 1, **variables)
    forked = Job(tmp_path / "forked").fork(script, "forked", 1, **variables)
    assert forked.wait(succeeds=False).statuses == new.wait(succeeds=False).statuses
    assert ending in new.output
    # On Python 3.15, Triton lists its leaks as it is unloaded, which a fork never does.
    assert (
        forked.output.partition("nanobind: leaked")[0]
        == new.output.partition("nanobind: leaked")[0]
    )


def test_forks_share_no_variable_and_no_random_state(job):
    code = (
        "import os, random, numpy, torch\n"
        "print(os.environ.get('ONLY_FIRST'), random.random(), numpy.random.rand(), torch.rand(1))"
    )
    job.fork("-c", code, ONLY_FIRST=1).wait().fork("-c", code).wait()
    first, second = (line.split() for line in job.output.splitlines())
    assert (first[0], second[0]) == ("1", "None")
    assert set(first).isdisjoint(second)


def test_a_wait_times_out_and_a_signal_ends_it(job):
    (process,) = job.fork("-c", "import time; print('up'); time.sleep(600)").processes
    eventually(lambda: "up" in job.output)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.1)
    process.terminate()
    assert process.wait(400) == process.poll() == -signal.SIGTERM


def test_nothing_outlives_a_client_that_is_killed(job):
    rank = (
        "import os, subprocess, time\n"
        "helper = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "print('pids', os.getppid(), os.getpid(), helper.pid, 'end'); time.sleep(600)"
    )
    client = (
        "import sys, time; from tests.support.launching import Job\n"
        "Job('.').fork('-c', sys.argv[1]); time.sleep(600)"
    )
    job.start(sys.executable, "-c", client, rank, PYTHONPATH=ROOT)
    eventually(lambda: "end" in job.output)
    pids = job.output.partition("pids")[2].split()[:3]
    assert [is_running(pid) for pid in pids] == [True] * 3
    os.kill(job.processes[0].pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
