"""A loader ran out before its peers'."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.failures.patterns.explanation import (
    Explanation,
    is_out_of_step,
    its_peers,
)
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if finding.kind == "failure" and finding.cause != "exited":
        return None
    if not any(each.call for each in scene.values()):
        return None
    passes = {
        rank: {epoch: (batches, ended) for epoch, batches, ended in each.trail.get("passes", ())}
        for rank, each in scene.items()
    }
    for epoch in sorted({epoch for own in passes.values() for epoch in own}):
        counts = {rank: own[epoch] for rank, own in passes.items() if epoch in own}
        longest = max(counts, key=counts.__getitem__)
        most, known_in_full = counts[longest]
        # Loaders of unequal length are harmless in a loop that starts them again.
        short = {
            rank: batches
            for rank, (batches, ended) in counts.items()
            if ended and batches < most and scene[rank].trail.get("out_of_data")
        }
        if short and (is_out_of_step(finding, scene) or set(finding.ranks) <= short.keys()):
            return Explanation(
                "uneven_data",
                short,
                f"The loader of {words.rank_list(short)} ran out after {min(short.values())} batches in epoch "
                f"{epoch}, where rank {longest}'s had {most}{'' if known_in_full else ' or more'}"
                f"{its_peers(scene, short)}.",
                "Give every rank as many batches, as DistributedSampler does, or train inside DDP's join(). "
                "For a stream, all-reduce a flag in each step, and stop when any rank has run out.",
            )
    return None
