"""Finds a rank whose peers lost their connections, and that reported no error, stall or exit."""

from __future__ import annotations

from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.finding import Finding, who
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import (
    lost_peers,
    standing_error,
    standing_stall,
    timed_out,
)


def find(analysis: Analysis) -> list[Finding]:
    run = analysis.run
    silent = {
        number
        for number in lost_peers(run)
        if number not in run.ranks
        or not (run.ranks[number].exit or standing_stall(run.ranks[number]))
    }
    errors = filter(None, map(standing_error, run.ranks.values()))
    if not silent or any(map(timed_out, errors)):
        return []
    summary = f"{who(run, silent)} vanished without a word, and peers lost their connections."
    return [
        failure_wording.finding(
            analysis, sorted(silent), "vanished", summary, failure_wording.SIGNAL_ADVICE["SIGKILL"]
        )
    ]
