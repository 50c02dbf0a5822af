import io
import re

import pytest
from rich.console import Console

from tests.report.building import Builder, slow
from torch_otel.report.render import tables, terminal

NASTY = "[bold]x[/] [/nothing] :smile: http://a.b 'q' 12"


def report(group="0"):
    return (
        Builder(2)
        .train(20, slow(1, data=0.05, checkpoint=0.1, evaluation=0.02), group=group)
        .report()
    )


def screen(width, color_system="standard"):
    return Console(
        file=io.StringIO(), force_terminal=True, color_system=color_system, width=width, height=25
    )


def test_a_pipe_gets_the_verdict_first_and_whole_plain_lines(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    summary = report("g" * 300)
    text = terminal.render(summary)
    assert text.startswith(summary["verdict"] + "\n")
    assert "\x1b" not in text
    for table in (tables.step_time(summary), tables.collectives(summary)):
        for row in (table.header, *table.rows):
            assert row in [re.split(r"  +", line.strip()) for line in text.splitlines()]


@pytest.mark.parametrize("console", [None, screen(80)], ids=["pipe", "terminal"])
def test_the_jobs_text_is_never_markup_emoji_or_highlighted(console):
    summary = report(NASTY)
    summary["notes"] = [NASTY]
    summary["findings"][0].update(
        summary=NASTY, advice=NASTY, evidence=[NASTY], stacks={"1": NASTY}
    )
    text = terminal.render(summary, console)
    assert text.count(NASTY) == 5 + text.count("all_reduce")
    assert ("\x1b[1m" in text) == (console is not None)


@pytest.mark.parametrize("width", [10, 60, 80, 120])
def test_a_narrow_terminal_gets_every_cell_whole_under_its_header(width):
    summary = report()
    text = terminal.render(summary, screen(width, None))
    for table in (tables.step_time(summary), tables.collectives(summary)):
        body = text.partition(table.title + "\n")[2].partition("  " + table.footer)[0]
        rows = [{} for _ in table.rows]
        for part in body.split("\n\n"):
            header, *cells = (re.split(r"  +", line.strip()) for line in part.splitlines())
            assert header[: table.key_columns] == table.header[: table.key_columns]
            for row, values in zip(rows, cells, strict=True):
                row.update(zip(header, values, strict=True))
        assert rows == [dict(zip(table.header, row, strict=True)) for row in table.rows]
        assert width < 60 or max(map(len, body.splitlines())) <= width
