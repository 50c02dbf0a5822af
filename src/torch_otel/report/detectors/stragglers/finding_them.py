"""Finds ranks that others wait for, steadily or in recurring pauses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.detectors.stragglers import planned_delay
from torch_otel.report.detectors.stragglers.delay import Delay, is_late
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import lateness
from torch_otel.report.facts.steps.lateness import Lateness


def find(analysis: Analysis) -> list[Finding]:
    """Every straggler is in one finding, with those that are slow in the same way. The costliest come first."""
    worst = _delays(analysis)
    merged = sorted(_alike(analysis, list(worst.values())), key=lambda same: -same[0].cost)
    return [
        planned_delay.explain(analysis, first.finding(set(worst), others))
        for first, *others in merged
    ]


def _alike(analysis: Analysis, delays: list[Delay]) -> Iterator[list[Delay]]:
    """Sets with one cause, the costliest first in each. A few that differ much in size stay apart."""
    by_cause: dict[tuple[str, bool, bool], list[Delay]] = defaultdict(list)
    for delay in sorted(delays, key=lambda delay: -delay.cost):
        planned = planned_delay.is_the_cause(analysis, delay.rank, delay.cause)
        by_cause[delay.cause, delay.recurring, planned].append(delay)
    for first, *rest in by_cause.values():
        sets = [[first]]
        for delay in rest:
            if len(rest) >= thresholds.FEW_STRAGGLERS or delay.resembles(sets[-1][0]):
                sets[-1].append(delay)
            else:
                sets.append([delay])
        yield from sets


def _delays(analysis: Analysis) -> dict[int, Delay]:
    """Of each straggler, from the group in which it costs most."""
    worst: dict[int, Delay] = {}
    for members in lateness.groups(analysis):
        series = lateness.by_rank(analysis, members)
        for rank, compared in series.items():
            steady = _steady_stretch(compared)
            if late := steady or _recurring_pauses(rank, series):
                delay = Delay(analysis, rank, late, compared, recurring=not steady)
                if _is_a_fault(delay) and (rank not in worst or delay.cost > worst[rank].cost):
                    worst[rank] = delay
    return worst


def _steady_stretch(series: list[Lateness]) -> list[Lateness]:
    """The stretch in which it is late most steadily, if that is more than a passing spell."""
    first, end, best_score = 0, 0, 0.0
    start, score = 0, 0.0
    for index, each in enumerate(series):
        if score <= 0:
            start, score = index, 0.0
        score += 1 if is_late(each) else -thresholds.ON_TIME_PENALTY
        if score > best_score:
            first, end, best_score = start, index + 1, score
    stretch = series[first:end]
    glaring = all(
        each.excess >= max(thresholds.GLARING_S, thresholds.GLARING_SHARE * each.period)
        for each in stretch
    )
    enough_if_glaring = max(thresholds.GLARING_SCORE, thresholds.GLARING_RUN_SHARE * len(series))
    convincing = best_score >= thresholds.CONVINCING_SCORE or (
        glaring and best_score >= enough_if_glaring
    )
    ongoing = end >= len(series) - 1
    lasting = len(stretch) >= min(
        thresholds.LASTING_RUN_SHARE * len(series), thresholds.LASTING_STEPS
    )
    return (
        stretch if convincing and (ongoing or lasting) and not _is_luck(series, best_score) else []
    )


def _is_luck(series: list[Lateness], score: float) -> bool:
    """Where work varies at random, a rank is late by chance as often as it is early."""
    early = sum(is_late(each._replace(excess=-each.excess)) for each in series) / len(series)
    odds = min(early / (1 - early), 1.0) if early < 1 else 1.0
    return bool(len(series) * odds**score > thresholds.CHANCE)


def _recurring_pauses(rank: int, series: dict[int, list[Lateness]]) -> list[Lateness]:
    """Long pauses every so often, as garbage collection makes, that no other rank has."""

    def pauses(of: int) -> list[Lateness]:
        return [
            each
            for each in series[of]
            if each.excess >= max(thresholds.PAUSE_S, thresholds.PAUSE_SHARE * each.period)
        ]

    own, compared = pauses(rank), series[rank]
    lost, whole = _lost_to(own), sum(each.period for each in compared)
    least = max(thresholds.PAUSES_RUN_SHARE * whole, thresholds.LATE_S * len(compared))
    if len(own) < thresholds.LEAST_PAUSES or lost < least:
        return []
    others = [_lost_to(pauses(other)) for other in series if other != rank]
    usual = median(others or [0])
    return own if lost >= thresholds.PAUSES_OVER_PEERS * usual else []


def _lost_to(pauses: list[Lateness]) -> float:
    """One or two that are much longer than the rest are accidents, and count only as the rest do."""
    lengths = sorted(each.excess for each in pauses)
    recurring = min(lengths[-thresholds.RECURRING :], default=0.0)
    return sum(min(length, recurring) for length in lengths)


def _is_a_fault(delay: Delay) -> bool:
    if delay.excess < thresholds.LATE_S:
        return False
    if delay.most_waited < thresholds.WAITED_SHARE * delay.excess:
        return False  # it is slower, but nobody waits for it
    if delay.recurring and delay.cause == "other":
        return False  # rank 0 logs and evaluates now and then
    # A few delays in no one place are a busy host's noise.
    explained = delay.explained >= thresholds.EXPLAINED_SHARE * delay.excess
    return explained or delay.throughout or len(delay.late) >= thresholds.FEW_STEPS
