"""Finds a rank that its launcher saw killed or exit, with nothing else to explain it."""

from __future__ import annotations

import signal

from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.finding import Finding, who
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import standing_error, standing_stalls


def find(analysis: Analysis) -> list[Finding]:
    run = analysis.run
    stalls = standing_stalls(run)
    ended = {
        number: rank.exit_code
        for number, rank in run.ranks.items()
        if rank.exit_code
        and rank.launchers_word
        and run.came_before_any_signal(rank.launchers_word.start)
        and not (
            standing_error(rank) or number in stalls or (rank.exit and rank.exit.error is not None)
        )
    }
    if not ended:
        return []
    code = min(ended.values())  # a signal before an exit status
    ranks = sorted(number for number in ended if ended[number] == code)
    if code > 0:
        summary = f"{who(run, ranks)} exited with status {code}."
        return [
            failure_wording.finding(
                analysis, ranks, "exited", summary, "Read the end of its output."
            )
        ]
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    advice = failure_wording.SIGNAL_ADVICE.get(
        name, "Read its standard error, and its host's system log."
    )
    if name == "SIGKILL" and run.ranks[ranks[0]].oom_kills == 0:
        advice = (
            "The kernel counted no out-of-memory kill in its cgroup. "
            "Look at the scheduler's log, and for a person or daemon that sent it."
        )
    if code == failure_wording.ABORTED and "nccl" in run.backend:
        advice = failure_wording.ABORTED_ON_NCCL
    return [
        failure_wording.finding(
            analysis, ranks, "killed", f"{who(run, ranks)} was killed by {name}.", advice
        )
    ]
