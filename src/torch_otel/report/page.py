"""The report as one page. It has no script and fetches nothing."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timezone
from importlib.resources import files
from statistics import median_low

from torch_otel.model import names
from torch_otel.report import charts, tables, verdict, words
from torch_otel.report.charts import escape
from torch_otel.report.run import Run
from torch_otel.report.summary import Json
from torch_otel.report.tables import Table

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(report: Json, run: Run) -> str:
    style = files("torch_otel.report").joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Run {escape(report['run_id'])}: torch-otel</title><style>{style}</style></head>"
        "<body>\n" + "\n".join(_body(report, run)) + "\n</body></html>\n"
    )


def _body(report: Json, run: Run) -> Iterator[str]:
    began = datetime.fromtimestamp(run.start / 1e9, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")
    facts = [
        f"Run {report['run_id']}",
        began,
        f"world size {report['world_size']}",
        f"{report['steps']} steps",
    ]
    for setup in run.named.get(names.SETUP, [])[:1]:
        facts.append(f"torch {setup.attributes.get(names.TORCH_VERSION)}")
        facts += [str(setup.attributes[names.BACKEND])] if names.BACKEND in setup.attributes else []
    yield _faint(" · ".join(facts))
    yield from _verdict(report)
    yield from map(_faint, report["notes"])

    findings = report["findings"]
    at_fault = {rank for finding in findings for rank in finding["ranks"]}
    if (step := _step_to_show(run, findings)) is not None:
        yield f"<h2>Step {step}, rank by rank</h2>"
        yield charts.timeline(run.timelines[step], tables.shown_ranks(report), at_fault)
        yield _legend({**{phase: phase for phase in names.PHASES}, "collective": "collective"})
        yield _faint(
            "A long collective is a rank that waits. Each lane starts at its own step's start."
        )
    slow = {
        rank for finding in findings if finding["kind"] == "straggler" for rank in finding["ranks"]
    }
    if chart := charts.step_times(run, slow):
        yield "<h2>Step time over the run</h2>" + chart
        own = {
            "culprit": f"own time of {words.rank_list(slow)}",
            "others": "own time of the others",
        }
        yield _legend({"step": "step", **(own if slow else {})})
    yield _table(tables.step_time(report)._replace(title="Time by rank and phase"), _heat(report))
    yield _table(tables.throughput(report))
    yield _table(tables.collectives(report))
    if plan := report["torchrec"]:
        yield "<h2>TorchRec plan</h2>" + "".join(
            f"<p>{escape(line)}</p>" for line in tables.plan_lines(plan)
        )
        yield _table(tables.plan_memory(plan))
        yield _table(tables.plan_tables(plan))


def _verdict(report: Json) -> Iterator[str]:
    if not report["findings"]:
        healthy = report["verdict"] == verdict.HEALTHY
        yield (
            f'<section class="verdict{" healthy" if healthy else ""}"><div class="kind">Verdict</div>'
            f"<h1>{escape(report['verdict'])}</h1></section>"
        )
    for index, finding in enumerate(report["findings"]):
        heading = "h2" if index else "h1"
        evidence = "".join(f"<li>{escape(line)}</li>" for line in finding["evidence"])
        stacks = "".join(
            f"{_faint(f'Rank {rank}, innermost call last')}<pre>{escape(stack)}</pre>"
            for rank, stack in finding["stacks"].items()
        )
        yield (
            f'<section class="verdict"><div class="kind">{finding["kind"]}</div>'
            f"<{heading}>{escape(finding['summary'])}</{heading}><ul>{evidence}</ul>"
            f"<p><b>Next:</b> {escape(finding['advice'])}</p>{stacks}</section>"
        )


def _step_to_show(run: Run, findings: list[Json]) -> int | None:
    """The one that the verdict is about, or else a recent one that most ranks have."""
    for finding in findings:
        if finding["step"] in run.timelines:
            return int(finding["step"])
    lanes = {step: len({bar.rank for bar in bars}) for step, bars in run.timelines.items()}
    return max(lanes, key=lambda step: (lanes[step], step), default=None)


def _heat(report: Json) -> dict[tuple[str, str], float]:
    """By rank and column, from 0 to 1: how far above the typical rank, as a share of the step."""
    measured = [rank for rank in report["ranks"] if rank["steps"]]
    heat = {}
    for column in names.CAUSES:
        typical = median_low([rank["phases"].get(column, 0) for rank in measured] or [0])
        for rank in measured:
            excess = rank["phases"].get(column, 0) - typical
            heat[str(rank["rank"]), column] = min(
                max(4 * excess / (rank["step_time"]["p50"] or 1), 0), 1
            )
    return heat


def _table(table: Table, heat: dict[tuple[str, str], float] | None = None) -> str:
    def cell(tag: str, row: list[str], index: int) -> str:
        warmth = (heat or {}).get((row[0], table.header[index]))
        style = (
            ""
            if warmth is None
            else f' style="background:rgb(var(--heat)/{0.04 + 0.66 * warmth:.2f})"'
        )
        kind = ' class="word"' if index < table.text_columns else ""
        return f"<{tag}{kind}{style}>{escape(row[index])}</{tag}>"

    if not table.rows:
        return ""
    rows = "".join(
        f"<tr>{''.join(cell('td' if number else 'th', row, i) for i in range(len(row)))}</tr>"
        for number, row in enumerate((table.header, *table.rows))
    )
    footer = table.footer + (" A darker cell is further above the typical rank." if heat else "")
    return f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{rows}</table></div>{_faint(footer)}'


def _legend(labels: dict[str, str]) -> str:
    keys = "".join(
        f'<span class="key {kind}">{escape(label)}</span>' for kind, label in labels.items()
    )
    return f'<p class="faint">{keys}</p>'


def _faint(text: str) -> str:
    return f'<p class="faint">{escape(text)}</p>' if text else ""
