"""Many runs at a glance: which waste the most and why, and which hosts keep being at fault."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from torch_otel.report import words
from torch_otel.report.collected.run import Run
from torch_otel.report.facts.layout import hosts
from torch_otel.report.present import blocks, page
from torch_otel.report.present.summary import Json
from torch_otel.report.present.tables import Table

SILENT_AFTER_S = 300.0
WHILE_IT_RUNS = ("straggler", "bottleneck", "correctness")
"""The kinds that don't stop a job."""
_OF_A_HOST = ("cpu_contention", "oversubscription", "memory_growth")


def entries(report: Json, run: Run) -> list[Json]:
    """Its findings and bottlenecks, each with a `kind`, `hosts` and `share`. Most bottlenecks blame no host."""
    faults = [{**each, "kind": "correctness", "hosts": []} for each in report["correctness"]]
    return [{"share": None, **each} for each in (*faults, *report["findings"])] + [
        {
            **each,
            "kind": "bottleneck",
            "hosts": hosts.of(run, each["ranks"]) * (each["cause"] in _OF_A_HOST),
        }
        for each in report["bottlenecks"]
    ]


def wasted(report: Json) -> dict[str, float]:
    """Rank-seconds by the budget's part, with those outside the steps."""
    if not (budget := report["budget"]):
        return {}
    parts = budget["parts"] | {key: budget[key] for key in ("setup", "restart", "stalled")}
    return {part: s * report["world_size"] for part, s in parts.items() if part != "compute"}


def card(report: Json, run: Run, quiet_s: float) -> Json:
    """One of `runs` in `runs --json`. `quiet_s` is the time since the job was last heard of."""
    found = entries(report, run)
    stop = next((each["kind"] for each in found if each["kind"] not in WHILE_IT_RUNS), None)
    if stop:
        state = "failed" if run.has_ended or stop == "failure" else "hung"
    elif run.was_signalled or run.has_ended:
        state = "stopped" if run.was_signalled else "ended"
    else:
        state = "running" if quiet_s < SILENT_AFTER_S else "silent"
    return {
        **{key: report[key] for key in ("run_id", "job", "world_size", "steps", "verdict")},
        "state": state,
        "goodput": report["budget"] and report["budget"]["goodput"],
        "wasted_rank_seconds": sum(wasted(report).values()) if report["budget"] else None,
        "last_seen": run.end / 1e9,
        "findings": [
            {key: each[key] for key in ("id", "kind", "cause", "hosts", "active")} for each in found
        ],
    }


def summarize(cards: Iterable[Json]) -> Json:
    """What `runs --json` prints."""
    runs = sorted(cards, key=lambda each: (-(each["wasted_rank_seconds"] or 0), each["run_id"]))
    blamed: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        for host in (host for finding in run["findings"] for host in finding["hosts"]):
            blamed[host].append(run["run_id"])
    listed: list[Json] = [
        {
            "host": host,
            "findings": len(ids),
            "runs": len(set(ids)),
            "run_ids": list(dict.fromkeys(ids)),
        }
        for host, ids in blamed.items()
    ]
    return {
        "runs": runs,
        "hosts": sorted(listed, key=lambda h: (-h["runs"], -h["findings"], h["host"])),
    }


def render_text(fleet: Json, terminal: Console | None) -> str:
    def runs() -> Iterator[blocks.Block]:
        for run in fleet["runs"]:
            yield blocks.text(f"{run['run_id']}  {name_of(run)}  {_figures(run)}", "bold")
            yield Text("  ") + blocks.text(run["verdict"])

    rows = [[h["host"], str(h["findings"]), str(h["runs"])] for h in fleet["hosts"]]
    table = Table("Hosts at fault", ["host", "findings", "runs"], rows, 1)
    return blocks.join([*runs(), *blocks.tabulate(table, None)], terminal)


def render_page(fleet: Json, links: dict[str, str]) -> str:
    """`links` has each run's own page, by its id."""
    return page.template("fleet.html").render(
        **fleet, links=links, name_of=name_of, figures=_figures, few=words.SEVERAL
    )


def name_of(run: Json) -> str:
    return str(run["job"]["name"] or run["job"]["service"] or "unnamed")


def _figures(run: Json) -> str:
    said = [run["state"], words.count(run["world_size"], "rank"), words.count(run["steps"], "step")]
    if run["goodput"] is not None:
        seconds = run["wasted_rank_seconds"]
        lost = (
            f"{seconds / 3600:,.1f} rank-hours"
            if seconds >= 3600
            else f"{seconds:,.0f} rank-seconds"
        )
        said += [f"goodput {run['goodput']:.0%}", f"{lost} wasted"]
    return ", ".join(said)
