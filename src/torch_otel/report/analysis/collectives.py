"""Each rank's traced collectives by kind, with their time split into waiting and transfer."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch_otel.report.analysis.percentiles import percentiles
from torch_otel.report.load.run import Calls, Run


def summarize(run: Run) -> list[dict[str, Any]]:
    """The last rank to arrive waits for nobody, so its duration is the transfer."""
    splits: dict[tuple[str, str, str, int], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
    for (group, _), entries in run.matched.items():
        timed = [entry for entry in entries if entry[2] >= 0]
        if len(timed) >= max(2, len(run.members[group])):
            transfer = min(entry[2] for entry in timed)
            for rank, signature, seconds, origin in timed:
                split = splits[signature.operation, group, origin, rank]
                split[0] += 1
                split[1] += seconds - transfer
                split[2] += transfer
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for key, calls in run.calls.items():
        totals[key[:3]] += sum(calls.durations)
    ordered = sorted(run.calls, key=lambda key: (-totals[key[:3]], key))
    return [_collective(key, run.calls[key], splits.get(key)) for key in ordered]


def _collective(
    key: tuple[str, str, str, int], calls: Calls, split: list[float] | None
) -> dict[str, Any]:
    return {
        **dict(zip(("operation", "group", "origin", "rank"), key, strict=True)),
        "calls": calls.count,
        "errors": calls.errors,
        "mean_size": calls.size / calls.count,
        "duration": percentiles(calls.durations),
        "waiting": split[1] / split[0] if split else None,
        "transfer": split[2] / split[0] if split else None,
        "bus_bandwidth": percentiles(calls.bandwidths)["p50"],
    }
