"""The report's tables of every rank and call, for the terminal and the page alike."""

from __future__ import annotations

from statistics import fmean
from typing import Any, NamedTuple

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.facts.places import Place
from torch_otel.report.present.summary import Json

MOST_RANKS = 16


class Table(NamedTuple):
    """Cells as plain text, not yet escaped. Every row is as long as the header."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int
    """The leading columns that are words. The rest are figures."""
    footer: str = ""
    key_columns: int = 1
    """The leading columns that tell rows apart. A table that is split repeats them."""


def shown_ranks(report: Json, most: int | None = MOST_RANKS) -> list[int]:
    """Those at fault, then the lowest."""
    known = [rank["rank"] for rank in report["ranks"]]
    if most is None:
        return known
    at_fault = [rank for finding in report["findings"] for rank in finding["ranks"][: most // 2]]
    present = set(known)
    return sorted(
        list(dict.fromkeys(r for r in at_fault[: most - 1] + known if r in present))[:most]
    )


def phase_columns(report: Json) -> list[str]:
    phases = [rank["phases"] for rank in report["ranks"]]
    rare = (names.GRAPH_PHASE, *names.INTERRUPTIONS, "paused")
    return [*names.CAUSES, *(n for n in rare if any(p.get(n) for p in phases)), "waiting"]


def phase_footer(report: Json) -> str:
    phases = [rank["phases"] for rank in report["ranks"]]
    footer = "Phases are means of a rank's own time. Its waiting for other ranks is shown apart."
    if all(p.get("waiting") is None for p in phases):
        footer = "Phases are means over traced steps, and include any waiting for other ranks."
    elif report["world_size"] > 1 and all(p.get("checkpoint") is None for p in phases):
        footer += " This run didn't record checkpoints and evaluation, so they count as waiting."
    if idle := [rank["device_idle"] for rank in report["ranks"] if rank["device_idle"] is not None]:
        footer += f" Times are the device's, which waits {words.seconds(fmean(idle))} a step for the host."
    return footer


def step_time(report: Json, *, whole: bool = False) -> Table:
    shown = set(shown_ranks(report, None if whole else MOST_RANKS))
    columns = phase_columns(report)
    rows = [
        [
            str(rank["rank"]),
            rank["host"] or "-",
            str(rank["steps"]),
            *(words.seconds(rank["step_time"][p]) for p in ("p50", "p95")),
            *(words.seconds(rank["phases"].get(column)) for column in columns),
        ]
        for rank in report["ranks"]
        if rank["rank"] in shown and rank["steps"]
    ]
    footer = phase_footer(report) + left_out(len(report["ranks"]), len(shown), "ranks")
    return Table("Step time", ["rank", "host", "steps", "p50", "p95", *columns], rows, 2, footer)


def throughput(report: Json) -> Table:
    def rate(value: float | None) -> str:
        return "-" if value is None else f"{value:,.1f}/s"

    rows = [
        [u, *(rate(r[key]) for key in ("per_second", "steady_per_second", "epoch_per_second"))]
        for u, r in report["throughput"].items()
    ]
    footer = "The run is from the first step's start to the last one's end, with every pause."
    if any(unit["estimated"] for unit in report["throughput"].values()):
        footer += " Items are estimated from traced steps."
    footer += " Ranks that share a batch count it once."
    return Table(
        "Throughput",
        ["items", "over the run", "after warm-up", "over epochs"],
        rows,
        1,
        footer,
    )


def collectives(report: Json, *, whole: bool = False) -> Table:
    groups, calls = (
        {each["group"]: _group(each) for each in report["groups"]},
        report["collectives"],
    )
    if not whole:
        shown = shown_ranks(report, 8)
        calls = [call for call in calls if call["rank"] in shown][: words.MANY]
    rows = [
        [
            call["operation"],
            groups.get(call["group"], call["group"]),
            *(str(call[name]) for name in ("origin", "rank")),
            f"{call['calls']}" + (f" ({call['errors']} failed)" if call["errors"] else ""),
            words.size(call["mean_size"]),
            *(words.seconds(call["duration"][p]) for p in ("p50", "p95", "p99")),
            words.seconds(call["waiting"]),
            words.seconds(call["transfer"]),
            words.bandwidth(call["bus_bandwidth"]),
        ]
        for call in calls
    ]
    header = ["operation", "group", "origin", "rank", "calls", "size", "p50", "p95", "p99"]
    footer = "" if all(call["every_call"] for call in calls) else "Traced calls only. "
    footer += "Waiting is for the last rank to arrive, and transfer is the rest (means)."
    if any("?" in row[1] for row in rows):
        footer += " A role with ? is inferred from the traffic."
    footer += left_out(len(report["collectives"]), len(calls), "rows")
    header += ["waiting", "transfer", "bus bandwidth"]
    return Table("Collectives", header, rows, 3, footer, key_columns=4)


def _group(group: Json) -> str:
    role = (group["role"] or f"unknown ({group['group']})").replace("_", " ")
    members = (
        group["ranks"]
        if len(group["ranks"]) <= 24
        else f"{group['ranks'][:20].rpartition(',')[0]},..."
    )
    return f"{role}{'?' if group['inferred'] else ''} {members}"


def compute(report: Json, most: int | None = None) -> Table:
    rows = [
        [
            f"{place.function} at {place}",
            words.first_line(place.code or "", 48),
            f"{e['share']:.0%}",
        ]
        for e in report.get("compute", ())[:most]
        if e["share"] >= 0.005 and (place := Place.of(e["where"]))
    ]
    footer = "Shares of the run, from samples of the stack."
    return Table("Inside compute", ["where", "code", "share"], rows, 2, footer)


def profile(found: Json | None, most: int = words.SEVERAL) -> list[Table]:
    def row(entry: Json) -> list[str]:
        name = words.first_line(entry["name"], 60)
        return [name, words.seconds(entry["seconds_per_step"]), f"{entry['share']:.0%}"]

    if not found:
        return []
    taken = f"From {words.count(len(found['steps']), 'profiled step')} of {words.rank_list(found['ranks'])}."
    beyond = [[str(e["rank"]), e["module"] or "-", *row(e)] for e in found["differences"][:most]]
    footers = {
        "operators": f"{taken} Each has its own time, without that of those inside it.",
        "modules": "Forward and backward together.",
        "kernels": "Shares are of all kernels' time.",
    }
    return [
        Table("Beyond its peers", ["rank", "module", "in", "a step", "share"], beyond, 3),
        *(
            Table(
                kind.title(),
                [kind[:-1], "a step", "share"],
                list(map(row, (found[kind] or [])[:most])),
                1,
                footer,
            )
            for kind, footer in footers.items()
        ),
    ]


def plan_memory(plan: Json, most: int | None = MOST_RANKS) -> Table:
    fullest = sorted(plan["ranks"], key=lambda rank: -rank["estimated"])[:most]
    rows = [
        [
            str(rank["rank"]),
            words.size(rank["estimated"]),
            words.size(rank["capacity"]),
            f"{rank['estimated'] / rank['capacity']:.1%}" if rank["capacity"] else "-",
            words.size(rank["used"]),
            words.seconds(rank["estimated_time"]),
            words.seconds(rank["measured_time"]),
        ]
        for rank in sorted(fullest, key=lambda rank: rank["rank"])
    ]
    used = (
        "the whole process's resident memory"
        if plan["tier"] == "ddr"
        else "the device's peak allocation"
    )
    footer = (
        f"Used is {used}. Planned time is for the tables, and measured time is all of forward and backward."
        + left_out(len(plan["ranks"]), len(rows), "ranks")
    )
    header = [
        "rank",
        "estimated",
        "capacity",
        "of capacity",
        "used",
        "planned time",
        "measured time",
    ]
    return Table(f"{plan['tier'].upper()} by rank", header, rows, 1, footer)


def plan_tables(plan: Json, most: int | None = words.MANY) -> Table:
    def word(table: dict[str, Any], name: str) -> str:
        return str(table.get(name, "-"))

    rows = [
        [
            *(
                word(table, name)
                for name in ("name", "sharding_type", "compute_kernel", "rank_set")
            ),
            f"{word(table, 'rows')} x {word(table, 'dimension')}",
            *(words.size(table.get(name)) for name in ("size", "hbm", "ddr")),
        ]
        for table in plan["tables"][:most]
    ]
    header = ["table", "sharding", "kernel", "ranks", "shape", "size", "HBM", "DDR"]
    return Table(
        "Largest tables",
        header,
        rows,
        4,
        left_out(plan["table_count"] or 0, len(rows), "tables").strip(),
    )


def left_out(total: int, shown: int, what: str) -> str:
    return f" {total - shown} more {what} are not shown." if total > shown else ""
