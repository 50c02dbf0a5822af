"""The report for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from torch_otel.report import tables, words
from torch_otel.report.summary import Json
from torch_otel.report.tables import Table

_STACK_LINES = 16
_MOST_FINDINGS = 5


def render(report: Json) -> str:
    return "".join(words.printable(line).rstrip() + "\n" for line in _lines(report))


def _lines(report: Json) -> Iterator[str]:
    findings = report["findings"]
    if not findings:
        yield from (report["verdict"], "")
    for finding in findings[:_MOST_FINDINGS]:
        yield finding["summary"]
        yield from (f"  - {line}" for line in finding["evidence"])
        yield f"  Next: {finding['advice']}"
        for rank, stack in finding["stacks"].items():
            yield f"  Rank {rank}, innermost call last:"
            yield from (f"  {line}" for line in stack.splitlines()[-_STACK_LINES:])
        yield ""
    if len(findings) > _MOST_FINDINGS:
        yield f"{len(findings) - _MOST_FINDINGS} more findings are in --json."
    yield f"Run {report['run_id']}: world size {report['world_size']}, {report['steps']} steps."
    yield from report["notes"]
    for table in (tables.step_time(report), tables.throughput(report), tables.collectives(report)):
        yield from _table(table)
    if plan := report["torchrec"]:
        yield from ("", "TorchRec plan")
        yield from (f"  {line}" for line in tables.plan_lines(plan))
        yield from _table(tables.plan_memory(plan))
        yield from _table(tables.plan_tables(plan))


def _table(table: Table) -> Iterator[str]:
    if not table.rows:
        return
    rows = [[words.printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("", table.title)
    for row in rows:
        yield "  " + "  ".join(
            cell.ljust(width) if index < table.text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
    if table.footer:
        yield f"  {table.footer}"
