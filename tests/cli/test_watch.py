import os
import pty
import re
import shutil
import subprocess

import pytest

from tests.support.launching import ROOT, TORCH_OTEL, Job, command, environment, eventually
from torch_otel.cli.watch import Watcher
from torch_otel.report.errors import InputError
from torch_otel.report.load import export_lines, sources

RUN = ROOT / "tests" / "fixtures" / "format-1" / "earliest"


def test_a_pipe_gets_plain_lines_from_before_the_job_until_its_end(job, tmp_path):
    shutil.copytree(RUN, job.out / "the last job")
    with Job(tmp_path / "watcher") as watcher:
        watcher.start(TORCH_OTEL, "watch", job.out)
        eventually(lambda: "Waiting for a new one" in watcher.output)
        words = ["--part", "data", "--extra", 0.05, "--steps", 120]
        job.ranks("compared_job.py", *words, trace_first=0, trace_every=0).wait()
        lines = watcher.wait().output.splitlines()
    assert "\x1b" not in watcher.output
    steps = [int(re.search(r"step (\d+)", line)[1]) for line in lines[1:]]
    assert len({step for step in steps if 0 < step < 120}) >= 2
    assert re.search(
        r"step 120, ended, .* steps/s .*data \d+%.*ended: ranks 0, 1 \| .*data", lines[-1]
    )


def test_a_terminal_gets_a_screen_that_is_drawn_in_place():
    ours, theirs = pty.openpty()
    variables = environment(TERM="xterm", COLUMNS=80, LINES=24)
    subprocess.run(
        [TORCH_OTEL, "watch", "--run", sources.load(str(RUN)).run.run_id, RUN],
        stdin=theirs,
        stdout=theirs,
        env=variables,
        check=True,
        timeout=60,
    )
    shown = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert "\x1b[?25l" in shown
    assert "S straggler" in shown


def test_once_needs_a_run(tmp_path):
    result = command("watch", "--once", tmp_path)
    assert (result.returncode, "no spans" in result.stderr) == (2, True)
    assert "Rank 1 (on vm) is a straggler" in command("watch", "--once", RUN).stdout


def test_a_wrong_value_is_refused_by_name_and_a_broken_line_is_noted(tmp_path):
    path = next(shutil.copytree(RUN, tmp_path / "run").glob("rank1.*.traces.*"))
    text = path.read_text()
    watcher = Watcher(sources.Reader([str(tmp_path)], None, {}, 1, live=True))
    path.write_text(text + '{"resourceSpans":[\n')
    for _ in range(2):  # at the first look, it may still be arriving
        watcher.refresh()
    assert "has lines that can't be read" in watcher.line()
    with path.open("a") as file:
        file.write(text.replace('"intValue":"3"', '"stringValue":"three"'))
    with pytest.raises(InputError, match="is 'three', not an integer"):
        watcher.refresh()


def test_files_that_hosts_append_to_are_read_once_however_the_writes_are_cut(tmp_path, monkeypatch):
    decoded, decode = [], export_lines.decode
    contents = {
        tmp_path / f"host{n}" / p.name: p.read_bytes() for n, p in enumerate(RUN.glob("*.traces.*"))
    }
    reader = sources.Reader([str(tmp_path)], None, {}, 1, live=True)
    whole = sources.load(str(RUN)).run.spans
    for share in (0.001, 0.3, 0.31, 0.7, 1):
        for path, content in contents.items():
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(content[file.tell() : round(share * len(content))])
        reader.read()
    assert (reader.loaded().run.spans, reader.loaded().notes) == (whole, [])
    monkeypatch.setattr(export_lines, "decode", lambda line: decoded.append(line) or decode(line))
    with next(iter(contents)).open("a") as file:
        file.write('{"resourceSpans":[]}\n')
    reader.read()
    assert decoded == ['{"resourceSpans":[]}\n']
