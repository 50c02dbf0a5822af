"""Finds transfers that compute doesn't hide."""

from __future__ import annotations

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays, words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    from_saving,
    is_worth_fixing,
    line_of,
)
from torch_otel.report.detectors.bottlenecks import buffer_broadcast, redundant_sync
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps.savings import Saving

_BY_ROLE = {
    "tensor": "Keep each tensor-parallel group inside one host, or make it smaller.",
    "expert": "Keep each expert group on as few hosts as possible, and balance the tokens among experts.",
    "context": "Keep each context-parallel group inside one host, or make it smaller.",
}
_BY_ORIGIN = {
    "fsdp": "Give each rank a larger batch, shard within a host and replicate across hosts, communicate "
    "in bfloat16, or set reshard_after_forward=False where memory allows.",
    "deepspeed": "Set overlap_comm, give each rank a larger batch, or use a lower ZeRO stage where memory allows.",
    "torchrec": "Use a pipeline that overlaps the all-to-all with compute, or quantize the embeddings' traffic.",
}
_OWN_CALLS = (
    "Issue it with async_op=True and wait only where the result is needed, or do it less often."
)


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    run, whole = analysis.run, analysis.table
    table, transfer = whole.since(1), analysis.waits.transfer[whole.first > 0]
    # A rank that we have no data from may be the one that all the others wait for.
    if (
        not (len(table) and run.is_itemized)
        or run.missing_ranks
        or np.isnan(table.mean("own")).any()
    ):
        return []
    seconds = float(table.weights @ transfer)
    exposed = seconds / (whole.seconds or 1.0)
    share = exposed - sum(each.share or 0 for each in redundant_sync.find(analysis, stragglers))
    kinds = list(analysis.exposed_by_kind.items())
    if buffer_broadcast.find(analysis, stragglers):  # whose price also takes in packing them
        share -= (
            buffer_broadcast.exposed(analysis) / analysis.outlined_period * analysis.steady_share
        )
        kinds = [each for each in kinds if each[0][::2] != buffer_broadcast.KIND]
    longest = np.fmin(arrays.least(table.peak("waiting")), table.weights * transfer)
    saving = Saving(table, transfer, np.fmax(longest, transfer), share, table.ranks)
    if share < thresholds.EXPOSED_SHARE or not is_worth_fixing(saving):
        return []
    place = line_of(analysis, saving, ["waiting"])
    evidence = [
        f"{words.seconds(waited)} a step is for {operation} from {origin} on {analysis.layout.name(group)}."
        for (operation, group, origin), waited in kinds[: words.SEVERAL]
        if waited >= thresholds.BOTTLENECK_SHARE * kinds[0][1]
    ]
    return [
        from_saving(
            "communication",
            saving,
            f"Communication that compute doesn't hide took {exposed:.0%}: even the last rank to arrive waits "
            f"{words.seconds(seconds / table.steps)} a step{at(place)}. Hiding it would win back up to {share:.0%}.",
            evidence or ["No traced step says which calls it is for."],
            _advice(analysis, *kinds[0][0][1:]) if kinds else "See the table of collectives.",
            place,
        )
    ]


def _advice(analysis: Analysis, group: str, origin: str) -> str:
    role = analysis.layout.roles.get(group)
    if origin != "ddp":
        return _BY_ORIGIN.get(origin) or _BY_ROLE.get(role.name if role else "", _OWN_CALLS)
    made = next((span.attributes for span in analysis.run.named.get(names.DDP_INIT, ())), {})
    size, cap = (
        made.get(names.DDP + key) for key in ("total_parameter_size_bytes", "bucket_cap_bytes")
    )
    facts = (
        f"DDP reduces {words.size(size)} a step with bucket_cap_mb={cap / 2**20:g}. "
        if size and cap
        else ""
    )
    return (
        f"{facts}Accumulate gradients under no_sync() or use a larger batch, so that there is more compute "
        "for each reduction, or halve the traffic with the bf16_compress_hook."
    )
