"""Picks the ranks and hosts that a short report shows. Standing out is no fault in itself."""

from __future__ import annotations

from statistics import fmean
from typing import Any

from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.steps import lateness
from torch_otel.report.facts.steps.lateness import Standing


def stands_out(standing: Standing) -> bool:
    return standing.excess >= max(thresholds.LATE_S, thresholds.BOTTLENECK_SHARE * standing.period)


def find(analysis: Analysis, findings: list[Finding]) -> list[dict[str, Any]]:
    """Stragglers and ranks far above their peers, the slowest first. A whole host is one entry."""
    standings = lateness.standings(analysis)
    slow = {rank for each in findings if each.kind == "straggler" for rank in each.ranks}
    slow = {rank for rank, each in standings.items() if rank in slow or stands_out(each)}
    by_host = hosts.ranks_by_host(analysis.run)
    sets = [by_host[host] for host in hosts.wholly_within(analysis.run, slow)]
    sets += [[rank] for rank in sorted(slow.difference(*sets))]
    found = [
        (fmean(standings[rank].excess for rank in ranks), ranks, analysis.run.ranks[ranks[0]].host)
        for ranks in sets
    ]
    return [
        {"ranks": ranks, "host": host, "whole_host": len(ranks) > 1, "excess": excess}
        for excess, ranks, host in sorted(found, key=lambda each: -each[0])
    ]
