"""The report as text, for a terminal or a pipe.

Rich is given only `Text`, never a string, so nothing of the job's is read as markup or an emoji
code, or highlighted. It never wraps or cuts anything either: a terminal wraps sentences itself.
"""

from __future__ import annotations

import io
from collections.abc import Iterator

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from torch_otel.report import words
from torch_otel.report.render import tables
from torch_otel.report.render.summary import Json
from torch_otel.report.render.tables import Table

_COLUMN_GAP = 2
_STACK_LINES = 16
_MOST_FINDINGS = 5


def render(report: Json, terminal: Console | None = None) -> str:
    """Styled and with tables that fit, for a terminal. Without one, it is plain and of any width."""
    output = io.StringIO()
    styled = terminal is not None and terminal.color_system is not None
    console = Console(
        file=output,
        force_terminal=styled,
        color_system="standard" if styled else None,
        force_jupyter=False,
        legacy_windows=False,
        width=80,
        height=25,
    )
    for block in _blocks(report, terminal.width if terminal else None):
        if isinstance(block, Text):
            console.print(block, soft_wrap=True)
        else:
            console.width = sum((column.width or 0) + _COLUMN_GAP for column in block.columns)
            console.print(block)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def render_first_finding(report: Json) -> str:
    return "".join(f"{line.plain}\n" for line in _finding(tables.entries(report)[0]))


def _blocks(report: Json, width: int | None) -> Iterator[Text | rich.table.Table]:
    findings = tables.entries(report)
    if not findings:
        yield from (_text(report["verdict"], "bold"), Text())
    for finding in findings[:_MOST_FINDINGS]:
        yield from _finding(finding)
    if len(findings) > _MOST_FINDINGS:
        yield _text(f"{len(findings) - _MOST_FINDINGS} more findings are in --json.")
    yield _text(
        f"Run {report['run_id']}: world size {report['world_size']}, {report['steps']} steps."
    )
    yield from map(
        _text, (*tables.budget_lines(report), *tables.layout_lines(report), *report["notes"])
    )
    for table in (tables.step_time(report), tables.throughput(report), tables.collectives(report)):
        yield from _table(table, width)
    if plan := report["torchrec"]:
        yield from (Text(), _text("TorchRec plan", "bold"))
        yield from (_text(f"  {line}") for line in tables.plan_lines(plan))
        yield from _table(tables.plan_memory(plan), width)
        yield from _table(tables.plan_tables(plan), width)


def _finding(finding: Json) -> Iterator[Text]:
    yield _text(finding["summary"], "bold")
    yield from (_text(f"  - {line}") for line in finding["evidence"])
    yield from (_text(f"  Where: {line}") for line in finding["lines"])
    yield _text(f"  Next: {finding['advice']}")
    for ranks, stack in finding["stacks"].items():
        yield _text(f"  {ranks}, innermost call last:")
        yield from (_text(f"  {line}") for line in stack.splitlines()[-_STACK_LINES:])
    yield Text()


def _table(table: Table, width: int | None) -> Iterator[Text | rich.table.Table]:
    if not table.rows:
        return
    header, *rows = ([_text(cell) for cell in row] for row in (table.header, *table.rows))
    widths = [
        max(cell_len(cell.plain) for cell in column) for column in zip(header, *rows, strict=True)
    ]
    yield from (Text(), _text(table.title, "bold"))
    for number, columns in enumerate(_split(widths, table.key_columns, width)):
        part = rich.table.Table(box=None, padding=(0, 0, 0, _COLUMN_GAP), header_style="dim")
        for index in columns:
            is_words = index < table.text_columns
            part.add_column(
                header[index], justify="left" if is_words else "right", width=widths[index]
            )
        for row in rows:
            part.add_row(*(row[index] for index in columns))
        if number:
            yield Text()
        yield part
    if table.footer:
        yield _text(f"  {table.footer}", "dim")


def _split(widths: list[int], key_columns: int, room: int | None) -> list[list[int]]:
    """The columns of each part of a table that is too wide. Every part repeats the key columns."""
    keys = list(range(key_columns))
    parts = [keys.copy()]
    for index in range(key_columns, len(widths)):
        needed = sum(widths[each] + _COLUMN_GAP for each in (*parts[-1], index))
        if room is not None and needed > room and parts[-1] != keys:
            parts.append(keys.copy())
        parts[-1].append(index)
    return parts


def _text(line: str, style: str = "") -> Text:
    return Text(words.printable(line), style)
