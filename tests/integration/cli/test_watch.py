import os
import pty
import re
import shutil
import subprocess

from tests.support.launching import TORCH_OTEL, Job, environment, eventually
from tests.support.recorded import EARLIEST as RUN
from torch_otel.report.sources import reader


def test_a_pipe_gets_plain_lines_from_before_the_job_until_its_end(job, tmp_path):
    shutil.copytree(RUN, job.out / "the last job")
    with Job(tmp_path / "watcher") as watcher:
        watcher.start(TORCH_OTEL, "watch", job.out)
        eventually(lambda: "Waiting for a new one" in watcher.output)
        words = ["--part", "data", "--extra", 0.05, "--steps", 30, "--pause-at", 10, 20]
        job.ranks("compared_job.py", *words, trace_first=0, trace_every=0)
        for step in (10, 20):
            eventually(lambda step=step: f"step {step}," in watcher.output)
            (job.folder / f"go-on-{step}").touch()
        job.wait()
        lines = watcher.wait().output.splitlines()
    assert "\x1b" not in watcher.output
    assert re.search(r"step 30, ended, .*data \d+%.*ended: ranks 0, 1 \| ", lines[-1])


def test_a_terminal_gets_a_screen_that_is_drawn_in_place():
    ours, theirs = pty.openpty()
    variables = environment(TERM="xterm", COLUMNS=80, LINES=24)
    subprocess.run(
        [TORCH_OTEL, "watch", "--run", reader.load(str(RUN)).run.run_id, RUN],
        stdin=theirs,
        stdout=theirs,
        env=variables,
        check=True,
        timeout=400,
    )
    shown = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert "\x1b[?25l" in shown
    assert "S straggler" in shown
