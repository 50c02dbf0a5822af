"""Text and tables for a terminal or a pipe.

Rich is given only `Text`, never a string, so nothing of the job's is read as markup or an emoji
code, or highlighted. It never wraps or cuts anything either: a terminal wraps sentences itself.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from torch_otel.report import words
from torch_otel.report.present.tables import Table

Block = Text | rich.table.Table
_COLUMN_GAP = 2
_BAR = 40


def join(blocks: Iterable[Block], terminal: Console | None) -> str:
    """Styled for a terminal, and plain without one."""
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
    for block in blocks:
        if isinstance(block, Text):
            console.print(block, soft_wrap=True)
        else:
            console.width = sum((column.width or 0) + _COLUMN_GAP for column in block.columns)
            console.print(block)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def bars(shares: dict[str, float]) -> Iterator[Text]:
    """In ASCII, which every terminal and log has."""
    for part, share in shares.items():
        bar = text("#" * round(min(share, 1) * _BAR), "green" if part == "compute" else "yellow")
        yield text(f"  {part:<13} {share:4.0%} ") + bar


def tabulate(table: Table, width: int | None) -> Iterator[Block]:
    if not table.rows:
        return
    header, *rows = ([text(cell) for cell in row] for row in (table.header, *table.rows))
    widths = [
        max(cell_len(cell.plain) for cell in column) for column in zip(header, *rows, strict=True)
    ]
    yield from (Text(), text(table.title, "bold"))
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
        yield text(f"  {table.footer}", "dim")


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


def text(line: str, style: str = "") -> Text:
    return Text(words.printable(line), style)
