"""The report as text: the verdict, the budget and what to change, and then the figures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from torch_otel.report import words
from torch_otel.report.present import blocks, overview, prose, tables
from torch_otel.report.present.blocks import Block, tabulate, text
from torch_otel.report.present.summary import Json

_STACK_LINES, _SHORT_STACK_LINES = 16, 8


def render(report: Json, terminal: Console | None = None, *, whole: bool = False) -> str:
    """One screen, or with `whole` everything. Without a terminal it is plain and of any width."""
    width = terminal.width if terminal else None
    parts = [*_lead(report, whole=whole), *_figures(report, width, whole=whole)]
    if terminal and _rows(parts, terminal.width) >= terminal.height:
        parts += Text(), text(report["verdict"], "bold")  # the first has scrolled away
    return blocks.join(parts, terminal)


def _rows(parts: list[Block], width: int) -> int:
    return sum(max(-(-len(line) // width), 1) for line in blocks.join(parts, None).splitlines())


def render_first_finding(report: Json) -> str:
    first = prose.entries(report)[0]
    return blocks.join([text(first["summary"]), *_details(first, _STACK_LINES)], None)


def _lead(report: Json, *, whole: bool) -> Iterator[Block]:
    yield from (text(report["verdict"], "bold"), Text())
    if budget := report["budget"]:
        yield text(prose.budget_heading(budget))
        yield from (*blocks.bars(prose.budget_shares(budget)), Text())
    entries = prose.entries(report)
    shown = entries if whole else entries[: words.FEW]
    for number, entry in enumerate(shown):
        if not number:
            yield text("What to change", "bold")
        if entry["summary"] != report["verdict"]:
            yield text(entry["summary"], "bold")
        brief: Json = {} if whole or not number else {"evidence": [], "stacks": {}}
        yield from _details(entry | brief, _STACK_LINES if whole else _SHORT_STACK_LINES)
    if rest := Counter(f"{each['kind']} ({each['cause']})" for each in entries[len(shown) :]):
        yield text(f"--all also has: {', '.join(f'{n} x {kind}' for kind, n in rest.items())}.")
    if entries:
        yield Text()


def _details(entry: Json, stack_lines: int) -> Iterator[Text]:
    yield from (text(f"  - {line}") for line in entry["evidence"])
    yield from (text(f"  Where: {line}") for line in entry["lines"])
    yield text(f"  Next: {entry['advice']}")
    for ranks, stack in entry["stacks"].items():
        yield text(f"  {ranks}, innermost call last:")
        yield from (text(f"  {line}") for line in stack.splitlines()[-stack_lines:])


def _figures(report: Json, width: int | None, *, whole: bool) -> Iterator[Block]:
    yield text(
        f"Run {report['run_id']}: world size {report['world_size']}, {report['steps']} steps."
    )
    rates = [] if whole else overview.throughput(report)
    yield from map(text, (*rates, *prose.about_the_run(report), *report["notes"]))
    shown = [overview.step_time(report), overview.roles(report)]
    if whole:
        shown[0] = tables.step_time(report, whole=True)
        shown += tables.collectives(report, whole=True), tables.throughput(report)
        shown += tables.compute(report), *tables.profile(report.get("profile"))
    elif not report["findings"]:
        shown += tables.profile(report.get("profile"), words.FEW) or [tables.compute(report, 3)]
    for table in shown:
        yield from tabulate(table, width)
    if plan := report["torchrec"]:
        yield from (Text(), text("TorchRec plan", "bold"))
        yield from (text(f"  {line}") for line in prose.plan_lines(plan))
        if whole:
            yield from tabulate(tables.plan_memory(plan, None), width)
        yield from tabulate(tables.plan_tables(plan, None if whole else words.FEW), width)
    if not whole:
        yield from (Text(), text("torch-otel report --all prints every rank and call.", "dim"))
