"""Blocking transfers wait on each other."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.failures.patterns.explanation import Explanation
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if finding.kind != "hang":
        return None
    calls = {
        rank: each.call
        for rank, each in scene.items()
        if each.call and each.call.operation in names.TRANSFERS
    }
    for start in calls:
        cycle = [start]
        while (peer := calls[cycle[-1]].peer) in calls and peer is not None and peer not in cycle:
            cycle.append(peer)
        operations = {calls[rank].operation for rank in cycle}
        # A send and a receive that face each other have met, so something else holds them up.
        if peer == start and len(cycle) > 1 and (len(cycle) > 2 or len(operations) == 1):
            waits = ", ".join(
                f"rank {rank} {'sends to' if calls[rank].operation == 'send' else 'receives from'} {calls[rank].peer}"
                for rank in cycle[:4]
            )
            return Explanation(
                "send_cycle",
                cycle,
                f"{words.sentence(words.rank_list(cycle))} are each in a blocking transfer that waits for the "
                f"next{at(scene[start].place)}: {waits}{', and so on' * (len(cycle) > 4)}.",
                "Let even ranks send first and odd ranks receive first, or issue both with batch_isend_irecv.",
                contradicts=True,
            )
    return None
