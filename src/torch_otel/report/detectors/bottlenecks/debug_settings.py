"""Finds a costly debugging switch that was left on."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at
from torch_otel.report.facts import Analysis, places

_DOES = {
    "detect_anomaly": "records a stack for each operator, and checks each gradient",
    "profiler": "records every operator, and holds all of them in memory",
    "CUDA_LAUNCH_BLOCKING=1": "has the host wait for each kernel",
    "PYTORCH_NO_CUDA_MEMORY_CACHING=1": "has the driver allocate and free each tensor",
    "TORCH_CUDA_SANITIZER=1": "checks each kernel's use of memory in Python",
    "TORCH_NCCL_BLOCKING_WAIT=1": "has the host wait for each collective",
    "TORCH_NCCL_NAN_CHECK=1": "scans each collective's input",
    "TORCH_DISTRIBUTED_DEBUG=DETAIL": "compares all ranks over Gloo before each collective",
}
_CALLED = {
    "detect_anomaly": "Autograd's anomaly detection (detect_anomaly)",
    "profiler": "A profiler",
}
_PROFILED_ON_PURPOSE = 20
"""People profile this many steps and mean to."""


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    found: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for number, rank in analysis.run.ranks.items():
        for spell in rank.entries("switches"):
            steps = spell.get("last", rank.step_count - 1) - spell["first"] + 1
            steps += spell["earlier"]
            least = _PROFILED_ON_PURPOSE if spell["name"] == "profiler" else thresholds.LEAST_STEPS
            if spell["name"] in _DOES and steps >= max(least, rank.step_count / 2):
                found[spell["name"]][number] = spell
    if not found:
        return []
    on = sorted(found, key=list(_DOES).index)
    ranks = sorted({number for each in found.values() for number in each})
    place = places.named_in(next(iter(found[on[0]].values())))
    share = min(sum(places.mean_shares(analysis.run, ranks, ["recording_stacks"]).values()), 1.0)
    price = "What that costs can't be measured while it is on."
    if share:
        price = f"Recording the stacks alone took about {share:.0%} of the run."
    return [
        Bottleneck(
            "debug_setting",
            share or None,
            ranks,
            f"{_CALLED.get(on[0], on[0])} was left on{at(place)}. It {_DOES[on[0]]}. {price}",
            [f"{_CALLED.get(name, name)} is on too, and {_DOES[name]}." for name in on[1:]]
            + [f"It was on in most steps of {words.rank_list(found[on[0]])}."],
            "Turn it off, and give both runs to torch-otel compare for the whole price.",
            place,
        )
    ]
