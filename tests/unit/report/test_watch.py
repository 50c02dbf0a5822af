import re
import shutil

import pytest

from tests.support.launching import in_process
from tests.support.recorded import EARLIEST as RUN
from torch_otel.cli.watch import Watcher
from torch_otel.report.errors import InputError
from torch_otel.report.sources import export_lines
from torch_otel.report.sources.reader import Reader, load


def test_a_line_has_the_rate_the_budget_and_the_verdict(run_of):
    watcher = Watcher(Reader([str(run_of("compared_slow").out)], None, {}, 1, live=True))
    watcher.refresh()
    assert re.search(
        r"step 32, ended, .* steps/s .*data \d+%.*ended: ranks 0, 1 \| .*data", watcher.line()
    )


def test_once_needs_a_run(tmp_path):
    result = in_process("watch", "--once", tmp_path)
    assert (result.returncode, "no spans" in result.stderr) == (2, True)
    assert "Rank 1 (on vm) is a straggler" in in_process("watch", "--once", RUN).stdout


def test_a_wrong_value_is_refused_by_name_and_a_broken_line_is_noted(tmp_path):
    path = next(shutil.copytree(RUN, tmp_path / "run").glob("rank1.*.traces.*"))
    text = path.read_text()
    watcher = Watcher(Reader([str(tmp_path)], None, {}, 1, live=True))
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
    reader = Reader([str(tmp_path)], None, {}, 1, live=True)
    whole = load(str(RUN)).run.spans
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
