"""`--on-finding` and `--stop-hung-after`."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.launching import TORCH_OTEL, eventually
from torch_otel.live import hook
from torch_otel.live.tracker import Change

HANGS = """
import pathlib, subprocess, torch, torch_otel
child = subprocess.Popen(["sleep", "3600"], start_new_session=True)  # as a launcher's ranks are
pathlib.Path("child").write_text(str(child.pid))
with torch_otel.step(): pass
with torch_otel.step(): child.wait()
"""
CHANGE = Change("run", "run", {}, {"id": "hang-1", "summary": "$(touch made)"}, "open", 1, [])


def is_alive(pid):
    path = Path(f"/proc/{pid}/stat")
    return path.exists() and ") Z " not in path.read_text()


def test_a_hung_job_is_told_of_and_stopped_and_a_bystander_is_not(job):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        options = "--stop-hung-after", 2, "--on-finding", "sh -c 'cat >>told; exit 3'"
        job.start(TORCH_OTEL, "run", *options, "--", sys.executable, "-c", HANGS).wait(
            succeeds=False
        )
        assert (job.statuses, bystander.poll()) == ([124], None)
    assert job.output.index("stopped making progress") < job.output.index("is being stopped")
    assert "the --on-finding command exited with 3" in job.output
    (told,) = map(json.loads, (job.folder / "told").read_text().splitlines())
    assert (told["kind"], told["ranks"]) == ("hang", [0])
    eventually(lambda: not is_alive((job.folder / "child").read_text()))


def test_a_healthy_job_keeps_its_status_and_runs_no_hook(job):
    code = "import torch, torch_otel\nwith torch_otel.step(): pass\nraise SystemExit(0)"
    options = "--stop-hung-after", 600, "--on-finding", "touch told"
    job.start(TORCH_OTEL, "run", *options, "--", sys.executable, "-c", code).wait()
    assert not (job.folder / "told").exists()


def test_a_hook_gets_no_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (runner := hook.Hook("tee told $(touch made)")).tell(CHANGE)
    runner.wait(240)
    assert json.loads((tmp_path / "told").read_text())["summary"] == "$(touch made)"
    assert not (tmp_path / "made").exists()


def test_a_hook_that_hangs_holds_nothing_up_and_is_killed(monkeypatch, capsys):
    monkeypatch.setattr(hook, "TIMEOUT_S", 0.5)
    (runner := hook.Hook("sleep 3600")).tell(CHANGE)
    runner.wait(240)
    assert "was killed after 0.5 s" in capsys.readouterr().err
