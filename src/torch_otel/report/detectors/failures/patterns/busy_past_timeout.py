"""A rank was working, and not stuck, when its peers' wait timed out."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.collected.run import Rank
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.failures import failure_wording
from torch_otel.report.detectors.failures.patterns.explanation import Explanation
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops import stacks
from torch_otel.report.facts.stops.endings import standing_error, timed_out
from torch_otel.report.facts.stops.positions import Scene


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    ranks = analysis.run.ranks
    gave_up = [n for n, rank in ranks.items() if n not in finding.ranks and _gave_up(rank)]
    stalls = {n: stall for n in finding.ranks if n in ranks and (stall := ranks[n].stall)}
    if finding.cause != "not_arrived" or not gave_up or len(stalls) < len(finding.ranks):
        return None
    # A host that waits for its GPU spins, which is no work.
    if not all(
        stall.span.attributes.get(names.STALL_CPU, 0) >= thresholds.BUSY_SHARE
        and stall.device in (None, "idle")
        and not stall.in_flight
        for stall in stalls.values()
    ):
        return None
    first, stall = min(stalls.items())
    place = stacks.place_of(str(stall.span.attributes.get(names.STACK, "")))
    return Explanation(
        "busy_past_timeout",
        stalls,
        f"{words.sentence(words.rank_list(stalls))} was still working{at(place)} when "
        f"{words.rank_list(gave_up)} timed out waiting for it.",
        "Do that work before the job or before init_process_group, or give init_process_group a longer "
        "timeout. If it should have been over by then, look for a loop that never ends.",
        (
            f"Rank {first} was using {stall.span.attributes[names.STALL_CPU]:.0%} of a core, so it wasn't blocked.",
        ),
        {first: place} if place else None,
    )


def _gave_up(rank: Rank) -> bool:
    if call := standing_error(rank):
        return timed_out(call)
    was_waiting = rank.stall is not None and any(call.device for call in rank.stall.in_flight)
    return was_waiting and rank.exit_code == failure_wording.ABORTED
