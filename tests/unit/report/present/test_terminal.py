import io
import re

import pytest
from rich.console import Console

from tests.support import pipelines
from tests.support.building import Builder, slow
from torch_otel.model import names
from torch_otel.report.present import overview, tables, terminal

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
    text = terminal.render(summary, whole=True)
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
    text = terminal.render(summary, console, whole=True)
    assert text.count(NASTY) == 5 + text.rpartition("Collectives")[2].count("all_reduce")
    assert ("\x1b[1m" in text) == (console is not None)


@pytest.mark.parametrize("width", [10, 60, 80, 120])
def test_a_narrow_terminal_gets_every_cell_whole_under_its_header(width):
    summary = report()
    text = terminal.render(summary, screen(width, None), whole=True)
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


def wide(size, culprits, per_host=8):
    job = Builder(size, per_host=per_host)
    for rank in range(size):
        job.span("broadcast", rank, {names.OPERATION: "broadcast", names.GROUP: "0"})
    job.train(8, lambda step, rank: {"data": 0.05} if rank in culprits else {}, items=4)
    return job.report()


@pytest.mark.parametrize(("size", "culprits"), [(4, [1]), (1024, range(0, 1024, 4))])
def test_one_screen_has_the_verdict_the_budget_and_the_advice_in_that_order(size, culprits):
    summary = wide(size, culprits)
    text = terminal.render(summary, screen(100, None))
    assert sum(-(-len(line) // 100) or 1 for line in text.splitlines()) <= 45
    order = [text.index(part) for part in (summary["verdict"], "Goodput", "Next:", "Step time")]
    assert order == sorted(order)
    assert ("all_reduce" in text, "broadcast" in text) == (True, False)
    (finding,) = summary["findings"]
    assert finding["ranks"] == list(culprits)
    assert len(summary["ranks"]) == size
    assert len(summary["collectives"]) == 2 * size


@pytest.mark.parametrize(("height", "times"), [(20, 2), (80, 1)])
def test_a_verdict_that_scrolls_away_is_said_again_at_the_end(height, times):
    summary, console = wide(4, [1]), screen(200, None)
    console.height = height
    assert terminal.render(summary, console).count(summary["verdict"]) == times


def test_all_prints_every_rank_and_call():
    text = terminal.render(wide(40, [1]), whole=True)
    assert len(re.findall(r"^  \d+ +node", text, re.M)) == text.count("  broadcast") == 40


def test_a_slow_host_is_one_row_beside_the_distribution_and_lone_outliers():
    summary = wide(64, [*range(24, 32), 50])
    assert [(each["ranks"], each["whole_host"]) for each in summary["outliers"]] == [
        (list(range(24, 32)), True),
        ([50], False),
    ]
    table = overview.step_time(summary)
    assert {row[0]: row[table.header.index("data")] for row in table.rows} == {
        "lowest": "10.0 ms",
        "median": "10.0 ms",
        "highest": "60.0 ms",
        "all of node3": "60.0 ms",
        "50": "60.0 ms",
    }
    assert "Every rank of node3 is slow" in summary["findings"][0]["advice"]


def test_findings_that_do_not_fit_are_counted():
    causes = dict(enumerate(names.CAUSES))
    summary = (
        Builder(32)
        .train(30, lambda s, rank: {causes[rank]: 0.05} if rank in causes else {})
        .report()
    )
    assert len(summary["findings"]) == 6
    short, whole = terminal.render(summary), terminal.render(summary, whole=True)
    assert (short.count("Next:"), short.count("1 x straggler"), whole.count("Next:")) == (4, 2, 6)


def test_groups_with_one_role_are_added_up():
    (row,) = pipelines.job(2, 4, 4, lambda rank: 0.01).report()["roles"]
    assert [row[key] for key in ("role", "operation", "groups", "ranks", "calls")] == [
        "data",
        "all_reduce",
        2,
        8,
        10,
    ]
