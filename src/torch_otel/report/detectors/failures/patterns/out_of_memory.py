"""Host or device memory ran out."""

from __future__ import annotations

import re
import signal

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.bottlenecks import memory_growth
from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.failures.patterns.explanation import Explanation
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene

_ERRORS = re.compile(
    r"out ?of ?memory|memoryerror|can(no|')t allocate memory|bad_alloc", re.IGNORECASE
)
_TOO_LARGE = (
    "Use a smaller batch with gradient accumulation, activation checkpointing, or shard the model."
)
_ON_THE_HOST = (
    "Ask for more memory, or use fewer loader workers. The host's dmesg shows who used it."
)


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    if finding.kind != "failure" or finding.ranks[0] not in scene:
        return None
    rank, who = analysis.run.ranks[finding.ranks[0]], words.sentence(words.rank_list(finding.ranks))
    leaks = memory_growth.leaks(analysis)
    pressing = (each for left, each in leaks if left < thresholds.LEAK_KILLS_WITHIN_S)
    leak = next((each for each in pressing if finding.ranks[0] in each.ranks), None)
    evidence = (leak.summary, *leak.evidence[:1]) if leak else ()
    error = (
        f"{failure_wording.error_type(rank.exit)} {words.first_line(rank.exit.error or '')}"
        if rank.exit
        else ""
    )
    if finding.cause == "exception" and _ERRORS.search(error):
        on_device = re.search("CUDA|HIP|XPU|OutOfMemoryError", error)
        when = "" if finding.step is None else f" in step {finding.step}"
        summary = f"{who} ran out of {'GPU' if on_device else 'host'} memory{when}{at(scene[finding.ranks[0]].place)}."
        return Explanation(
            "out_of_memory", finding.ranks, summary, leak.advice if leak else _TOO_LARGE, evidence
        )
    if not (rank.exit_code == -signal.SIGKILL or finding.cause == "vanished"):
        return None
    if rank.oom_kills:
        summary = f"{who} was killed by the kernel when its cgroup ran out of memory."
    elif leak and leak.summary.startswith("Host"):
        ending = "was killed by SIGKILL" if rank.exit_code else "vanished"
        summary = (
            f"Memory rose steadily on {words.rank_list(leak.ranks)} until {who.lower()} {ending}."
        )
        if rank.oom_kills == 0:
            evidence += (
                "The kernel counted no out-of-memory kill in its cgroup, so a scheduler or daemon sent it.",
            )
    else:
        return None
    return Explanation(
        "out_of_memory", finding.ranks, summary, leak.advice if leak else _ON_THE_HOST, evidence
    )
