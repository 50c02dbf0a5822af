"""Tables that are as short for a thousand ranks as for four."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median

from torch_otel.report import words
from torch_otel.report.present import tables
from torch_otel.report.present.summary import Json
from torch_otel.report.present.tables import Table


def step_time(report: Json) -> Table:
    ranks = {rank["rank"]: rank for rank in report["ranks"] if rank["steps"]}
    columns = tables.phase_columns(report)

    def row(label: str, chosen: list[int], pick: Callable[[list[float]], float]) -> list[str]:
        figures = [
            [ranks[rank]["step_time"][p] for p in ("p50", "p95")]
            + [ranks[rank]["phases"].get(column) for column in columns]
            for rank in chosen
        ]
        known = (
            [each for each in column if each is not None] for column in zip(*figures, strict=True)
        )
        return [label, *(words.seconds(pick(each) if each else None) for each in known)]

    footer = tables.phase_footer(report)
    if len(ranks) <= words.FEW:
        rows = [row(str(rank), [rank], median) for rank in ranks]
    else:
        rows = [row("lowest", list(ranks), min), row("median", list(ranks), median)]
        rows.append(row("highest", list(ranks), max))
        outliers = report["outliers"]
        rows += [row(_name(each), each["ranks"], median) for each in outliers[: words.FEW]]
        if more := sum(len(each["ranks"]) for each in outliers[words.FEW :]):
            footer += f" Slow too: {words.count(more, 'more rank')}."
    return Table("Step time", ["rank", "p50", "p95", *columns], rows, 1, footer)


def _name(outlier: Json) -> str:
    return f"all of {outlier['host']}" if outlier["whole_host"] else str(outlier["ranks"][0])


def roles(report: Json) -> Table:
    inferred = {group["role"] for group in report["groups"] if group["inferred"]}
    shown = report["roles"][: words.SEVERAL]
    rows = [
        [
            each["operation"],
            (each["role"] or "unknown").replace("_", " ")
            + "?" * (each["role"] in inferred)
            + (f" x{each['groups']}" if each["groups"] > 1 else ""),
            each["origin"],
            f"{each['calls']:,.0f}" + (f" ({each['errors']} failed)" if each["errors"] else ""),
            words.size(each["mean_size"]),
            *map(words.seconds, (each["duration"]["p50"], each["waiting"], each["transfer"])),
        ]
        for each in shown
    ]
    footer = "For the typical rank, without set-up."
    if not all(each["every_call"] for each in shown):
        footer += " Traced calls only."
    if any("?" in row[1] for row in rows):
        footer += " A role with ? is inferred."
    footer += tables.left_out(len(report["roles"]), len(shown), "kinds")
    header = ["operation", "group", "origin", "calls", "size", "p50", "waiting", "transfer"]
    return Table("Collectives by role", header, rows, 3, footer, key_columns=3)


def throughput(report: Json) -> list[str]:
    def rate(unit: str, rates: Json) -> str:
        steady = rates["steady_per_second"]
        more = " (estimated)" if rates["estimated"] else ""
        more += "" if steady is None else f" ({steady:,.1f} after warm-up)"
        return f"{rates['per_second']:,.1f} {unit}/s{more}"

    rates = [rate(unit, each) for unit, each in report["throughput"].items()]
    return [f"Throughput: {', '.join(rates)}."] if rates else []
