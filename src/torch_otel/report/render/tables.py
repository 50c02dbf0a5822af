"""The report's tables, for the terminal and the page alike."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.render.summary import Json

MOST_RANKS = 16
_MOST_CALL_ROWS = 32
_MOST_TABLES = 20
_MOST_LINES = 8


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


def shown_ranks(report: Json, most: int = MOST_RANKS) -> list[int]:
    """Those at fault, then the lowest."""
    known = [rank["rank"] for rank in report["ranks"]]
    at_fault = [rank for finding in report["findings"] for rank in finding["ranks"][: most // 2]]
    present = set(known)
    return sorted(
        list(dict.fromkeys(r for r in at_fault[: most - 1] + known if r in present))[:most]
    )


def entries(report: Json) -> list[Json]:
    """The findings and the bottlenecks in one shape, with the verdict's first."""
    bottlenecks = [{**each, "kind": "bottleneck", "stacks": {}} for each in report["bottlenecks"]]
    earlier = [each for restart in report["restarts"] for each in restart["findings"]]
    leading = [each for each in earlier if report["verdict"].endswith(each["summary"])][-1:]
    found = [
        {**each, "lines": _lines_of_code(each), "stacks": _stacks(each)}
        for each in (*report["findings"], *leading, *bottlenecks)
    ]
    found.sort(key=lambda each: not report["verdict"].endswith(each["summary"]))
    if found and report["verdict"].endswith(found[0]["summary"]):
        found[0]["summary"] = report["verdict"]
    return found


def _lines_of_code(entry: Json) -> list[str]:
    def line(place: Json) -> str:
        code = f": {place['code']}" if place["code"] else ""
        return f"{place['file']}:{place['line']}, in {place['function']}{code}"

    where = entry["where"] or {}
    if "file" in where:
        return [line(where)]
    ranks = defaultdict(list)
    for rank, place in where.items():
        ranks[line(place)].append(int(rank))
    return [f"{words.rank_list(each)} at {text}" for text, each in ranks.items()][:_MOST_LINES]


def _stacks(entry: Json) -> dict[str, str]:
    """By the ranks that have it, so that each shows once."""
    same = entry.get("same_stack", {})
    return {
        words.sentence(words.rank_list(same.get(rank, [int(rank)]))): stack
        for rank, stack in entry["stacks"].items()
    }


def budget_lines(report: Json) -> list[str]:
    lines, budget, flops = [], report["budget"], report["flops"]
    if budget:
        shares = sorted(((s / budget["wall"], p) for p, s in budget["parts"].items()), reverse=True)
        parts = ", ".join(f"{part} {share:.0%}" for share, part in shares if share >= 0.005)
        outside = f"{words.seconds(budget['setup'])} before and after the steps"
        if budget["restart"]:
            outside += f" and {words.seconds(budget['restart'])} of restarts"
        lines.append(
            f"Time: {words.seconds(budget['wall'])} from the first step to the last: {parts}."
        )
        lines.append(f"Goodput: {budget['goodput']:.0%}, with {outside}.")
    lines += [
        each["summary"] for each in report["restarts"] if each["summary"] not in report["verdict"]
    ]
    if flops:
        rate = f"{flops['per_second_per_rank'] / 1e12:.3g} TFLOP/s a rank ({flops['source']})"
        use = "Set OTEL_PYTHON_TORCH_PEAK_FLOPS for its share of the peak"
        if flops["utilization"] is not None:
            use = f"That is {flops['utilization']:.1%} of the device's peak"
        lines.append(f"FLOPs: {rate}. {use}.")
    return lines


def layout_lines(report: Json) -> list[str]:
    lines, layout, pipeline, replay = [], report["layout"], report["pipeline"], report["replay"]
    if any(size > 1 for name, size in layout.items() if name != "data"):
        sizes = ", ".join(f"{name} {size}" for name, size in layout.items() if size > 1)
        inferred = any(group["inferred"] for group in report["groups"])
        lines.append(f"Layout: {sizes}{' (inferred from the traffic)' if inferred else ''}.")
    if pipeline and pipeline["bubble"] is not None:
        shape = f"{pipeline['stages']} stages and {pipeline['microbatches'] or 'an unknown number of'} microbatches"
        theory = pipeline["theoretical_bubble"]
        lines.append(
            f"Pipeline: {pipeline['schedule'] or 'an unknown schedule'} with {shape}. The bubble is "
            f"{pipeline['bubble']:.0%}"
            + ("." if theory is None else f", and in theory {theory:.0%}.")
        )
    if replay and replay["ideal"] is not None:
        lines.append(
            f"Replay: a step takes {words.seconds(replay['actual'])} and replays within "
            f"{abs(replay['error']):.1%}. With even work it would take {words.seconds(replay['ideal'])}."
        )
    return lines


def step_time(report: Json) -> Table:
    shown = shown_ranks(report)
    phases = [rank["phases"] for rank in report["ranks"]]
    rare = (names.GRAPH_PHASE, *names.INTERRUPTIONS)
    columns = [*names.CAUSES, *(n for n in rare if any(p.get(n) for p in phases)), "waiting"]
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
    footer = "Phases are means of a rank's own time. Its waiting for other ranks is shown apart."
    if rows and all(row[-1] == "-" for row in rows):
        footer = "Phases are means over traced steps, and include any waiting for other ranks."
    elif report["world_size"] > 1 and all(p.get("checkpoint") is None for p in phases):
        footer += " This run recorded only the waiting inside steps."
    if idle := [rank["device_idle"] for rank in report["ranks"] if rank["device_idle"] is not None]:
        footer += f" Times are the device's, which waits {words.seconds(fmean(idle))} a step for the host."
    header = ["rank", "host", "steps", "p50", "p95", *columns]
    return Table(
        "Step time", header, rows, 2, footer + _left_out(len(report["ranks"]), len(shown), "ranks")
    )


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


def collectives(report: Json) -> Table:
    shown, groups = (
        shown_ranks(report, 8),
        {each["group"]: _group(each) for each in report["groups"]},
    )
    calls = [call for call in report["collectives"] if call["rank"] in shown][:_MOST_CALL_ROWS]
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
            "-" if call["bus_bandwidth"] is None else words.size(call["bus_bandwidth"]) + "/s",
        ]
        for call in calls
    ]
    header = ["operation", "group", "origin", "rank", "calls", "size", "p50", "p95", "p99"]
    footer = "" if all(call["every_call"] for call in calls) else "Traced calls only. "
    footer += "Waiting is for the last rank to arrive, and transfer is the rest (means)."
    if any("?" in row[1] for row in rows):
        footer += " A role with ? is inferred from the traffic."
    footer += _left_out(len(report["collectives"]), len(calls), "rows")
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


def plan_lines(plan: Json) -> list[str]:
    if plan["failure"]:
        return list(plan["failure"])
    lines = [
        f"Plan {plan['fingerprint']}: {plan['table_count']} tables, {plan['proposals']} proposals "
        f"in {words.seconds(plan['seconds'])}."
    ]
    if plan["fullest_rank"] is not None:
        lines.append(
            f"The fullest rank is {plan['fullest_rank']}, with {plan['imbalance']:.2f} times the mean "
            f"{plan['tier'].upper()}."
        )
    if plan["pipelines"]:
        lines.append(f"Pipeline: {', '.join(plan['pipelines'])}.")
    return lines + [f"Warning: {warning}" for warning in plan["warnings"]]


def plan_memory(plan: Json) -> Table:
    fullest = sorted(plan["ranks"], key=lambda rank: -rank["estimated"])[:MOST_RANKS]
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
        + _left_out(len(plan["ranks"]), len(rows), "ranks")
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


def plan_tables(plan: Json) -> Table:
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
        for table in plan["tables"][:_MOST_TABLES]
    ]
    header = ["table", "sharding", "kernel", "ranks", "shape", "size", "HBM", "DDR"]
    return Table(
        "Largest tables",
        header,
        rows,
        4,
        _left_out(plan["table_count"] or 0, len(rows), "tables").strip(),
    )


def _left_out(total: int, shown: int, what: str) -> str:
    return f" {total - shown} more {what} are not shown." if total > shown else ""
