import io
import itertools
import sys

import pytest

from torch_otel.report.present import progress


def shown(monkeypatch, *, terminal, seconds_apart):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, seconds_apart).__next__)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress.Progress() as bar:
        bar.update(1, 2)
    return stream.getvalue()


def test_a_pipe_gets_plain_lines(monkeypatch):
    assert shown(monkeypatch, terminal=False, seconds_apart=3) == f"reading [{'#' * 15:30}]  50%\n"


def test_a_terminal_gets_a_bar_that_is_then_erased(monkeypatch):
    text = shown(monkeypatch, terminal=True, seconds_apart=3)
    assert "50%" in text
    assert text.endswith("\x1b[2K")


@pytest.mark.parametrize("terminal", [False, True])
def test_a_quick_read_shows_nothing(monkeypatch, terminal):
    assert shown(monkeypatch, terminal=terminal, seconds_apart=0.01) == ""
