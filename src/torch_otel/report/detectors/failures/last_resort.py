"""With nothing better to go by, finds a rank that left early, or the first to raise anything."""

from __future__ import annotations

from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.finding import Finding, who
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import lost_peers


def find(analysis: Analysis) -> list[Finding]:
    run = analysis.run
    if any(rank.interrupted for rank in run.ranks.values()):
        return []
    crashed = {n: r.exit for n, r in run.ranks.items() if r.exit and r.exit.error is not None}
    crashed = {n: end for n, end in crashed.items() if run.came_before_any_signal(end.start)}
    if early := lost_peers(run) - crashed.keys():
        summary = f"{who(run, early)} exited while its peers still needed it."
        advice = "Check that every rank has as many batches, or use DDP's join()."
        return [failure_wording.finding(analysis, sorted(early), "exited", summary, advice)]
    return [failure_wording.first_to_raise(analysis, crashed)] if crashed else []
