"""The TorchRec plan of a run, beside what its ranks really used."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch_otel.model import names
from torch_otel.model.step_table import COLUMNS, TICKS_A_SECOND
from torch_otel.report import words
from torch_otel.report.collected.run import Rank, Run


class Load(NamedTuple):
    """The rank that the planner expected to be busiest, with its estimates in seconds a step."""

    rank: int
    seconds: float
    over_mean: float
    tables: list[tuple[str, float]]
    """This rank's part of each, heaviest first."""


def heaviest(run: Run) -> Load | None:
    found = run.named[names.PLAN][-1].attributes if run.named.get(names.PLAN) else {}
    rank, most, over_mean = (
        found.get(f"{names.PLAN_PREFIX}cost.{n}") for n in ("max_rank", "max", "imbalance")
    )
    if rank is None or most is None or over_mean is None:
        return None
    tables = []
    for event in run.named[names.PLAN][-1].events:
        name, holders, cost = (
            event.get(names.TABLE_PREFIX + key) for key in ("name", "ranks", "cost")
        )
        if cost and rank in (holders or ()):
            tables.append((str(name), cost / len(holders)))
    return Load(rank, most, over_mean, sorted(tables, key=lambda table: -table[1]))


def summarize(run: Run) -> dict[str, Any] | None:
    if not run.named.get(names.PLAN):
        return None
    span = run.named[names.PLAN][-1]
    found = {name.removeprefix(names.PLAN_PREFIX): value for name, value in span.attributes.items()}
    tier = "ddr" if found.get("compute_device") == "cpu" else "hbm"
    capacity = found.get(f"{tier}.capacity") or []
    costs = found.get("cost.per_rank") or []
    used = "process" if tier == "ddr" else "device_peak"
    return {
        "fingerprint": found.get("fingerprint"),
        "seconds": span.seconds,
        "proposals": found.get("proposals"),
        "tier": tier,
        "fullest_rank": found.get(f"{tier}.max_rank"),
        "imbalance": found.get(f"{tier}.imbalance"),
        "ranks": [
            {
                "rank": rank,
                "estimated": estimated,
                "capacity": capacity[rank] if rank < len(capacity) else None,
                "estimated_time": costs[rank] if rank < len(costs) else None,
                "measured_time": _model_time(run.ranks[rank]) if rank in run.ranks else None,
                "used": run.ranks[rank].memory.get(used) if rank in run.ranks else None,
            }
            for rank, estimated in enumerate(found.get(f"{tier}.per_rank") or ())
        ],
        "tables": [
            {name.removeprefix(names.TABLE_PREFIX): value for name, value in event.items()}
            for event in span.events
            if names.TABLE_PREFIX + "name" in event
        ],
        "table_count": found.get("tables"),
        "pipelines": sorted(name for name, _ in run.pipelines),
        "warnings": _warnings(run, found.get("pipeline_type")),
        "failure": None if span.error is None else _failure(found, span.error),
    }


def _model_time(rank: Rank) -> float | None:
    """Its own time in forward and backward, which holds the dense layers too."""
    steps = rank.steps.singles.pick(rank.steps.singles.first > 0).sums
    steps = steps[steps[:, COLUMNS.index("unmeasured")] == 0]
    ticks = sum(
        steps[:, COLUMNS.index(phase)].sum(dtype=float) for phase in ("forward", "backward")
    )
    return float(ticks) / len(steps) / TICKS_A_SECOND if len(steps) else None


def _warnings(run: Run, assumed: str | None) -> list[str]:
    return [
        f"The storage estimator assumed the pipeline type {assumed!r}, but {name} ran, which holds "
        f"other batches in memory. Give it pipeline_type=PipelineType.{str(kind).upper()}."
        for name, kind in sorted(run.pipelines, key=str)
        if assumed and kind and kind != assumed
    ]


def _failure(found: dict[str, Any], message: str) -> list[str]:
    lines = [f"Planning failed ({found.get('error_type')}): {words.first_line(message)}"]
    for tier in ("hbm", "ddr", "ssd"):
        required, available = found.get(f"{tier}.required"), found.get(f"{tier}.available")
        if required and available is not None:
            short = f", {words.size(required - available)} short" if required > available else ""
            lines.append(
                f"{tier.upper()}: {words.size(required)} required, {words.size(available)} available{short}."
            )
    if found.get("partition_error"):
        lines.append(
            f"The partitioner last said: {words.first_line(str(found['partition_error']))}"
        )
    return lines
