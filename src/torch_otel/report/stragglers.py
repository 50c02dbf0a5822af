"""Finds ranks that others wait for, step after step.

Every rank's step is equally long, so we compare own time: the step less its waiting. Only
durations are compared, and hosts' clocks need not agree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, median, median_low
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.finding import Finding, hosts, who
from torch_otel.report.run import Row, Run

LEAST_S = 0.005
LEAST_SHARE = 0.04
_MOST_FINDINGS = 16
_FEW_STEPS = 20
_ADVICE = {
    "data": "Look at its data loader: its workers, its storage, and the size of its samples.",
    "forward": "Compare its inputs' sizes with other ranks', then its device's clocks and temperature.",
    "backward": "Compare its inputs' sizes with other ranks', then its device's clocks and its hooks.",
    "optimizer": "Compare its share of the parameters with other ranks', and look for offloading.",
    "gc": "Collect on all ranks at the same step, or call gc.freeze() after set-up.",
    "other": "Look at what only this rank does between phases: logging, metrics, copies to the host.",
}


class Lateness(NamedTuple):
    step: int
    excess: float
    """Own time beyond that of the typical other member."""
    period: float
    peer: int
    """That member."""

    @property
    def counts(self) -> bool:
        return self.excess >= max(LEAST_S, LEAST_SHARE * self.period)


def find(run: Run) -> list[Finding]:
    worst: dict[int, Finding] = {}
    for members in _groups(run):
        series = _lateness(run, members)
        for rank in series:
            steps = _sustained(series[rank])
            finding = (
                _describe(run, rank, steps, series[rank])
                if steps
                else _recurring(run, rank, series)
            )
            if finding and (rank not in worst or _cost(finding) > _cost(worst[rank])):
                worst[rank] = finding
    return sorted(worst.values(), key=_cost, reverse=True)[:_MOST_FINDINGS]


def _cost(finding: Finding) -> float:
    return float(finding.details["seconds_per_step"] * finding.details["steps"])


def _groups(run: Run) -> Iterator[list[int]]:
    """Only ranks that communicate in their steps can hold each other up."""
    memberships = {frozenset(run.members[group]) for group in run.step_groups} or {
        frozenset(run.ranks)
    }
    for members in memberships:
        measured = sorted(r for r in members if r in run.ranks and run.ranks[r].rows)
        if len(measured) > 1:
            yield measured


def _lateness(run: Run, members: list[int]) -> dict[int, list[Lateness]]:
    by_step: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for rank in members:
        for step, row in run.ranks[rank].rows.items():
            by_step[step].append((sum(row.own), rank))
    series: dict[int, list[Lateness]] = defaultdict(list)
    for step in sorted(by_step):
        ordered = sorted(by_step[step])
        if step == 0 or len(ordered) < 2:  # the first step is warm-up
            continue
        period = median_low(_period(run.ranks[rank].rows[step]) for _, rank in ordered)
        middles = (len(ordered) - 2) // 2, (len(ordered) - 1) // 2  # of the others
        for place, (own, rank) in enumerate(ordered):
            (low, peer), (high, _) = (ordered[middle + (place <= middle)] for middle in middles)
            series[rank].append(Lateness(step, own - (low + high) / 2, period, peer))
    return series


def _sustained(series: list[Lateness]) -> list[Lateness]:
    """The stretch in which it is late most steadily, if that is more than a passing spell."""
    best, best_score, start, score = (0, 0), 0.0, 0, 0.0
    for index, lateness in enumerate(series):
        if score <= 0:
            start, score = index, 0.0
        score += 1 if lateness.counts else -1.5
        if score > best_score:
            best, best_score = (start, index + 1), score
    first, end = best
    glaring = all(each.excess >= 0.2 * each.period for each in series[first:end])
    convincing = best_score >= 6 or (glaring and best_score >= max(3, 0.6 * len(series)))
    lasting = end - first >= 0.25 * len(series) or end >= len(series) - 1 or end - first >= 50
    return series[first:end] if convincing and lasting else []


def _recurring(run: Run, rank: int, series: dict[int, list[Lateness]]) -> Finding | None:
    """Long pauses every so often, as garbage collection makes, that no other rank has."""

    def pauses(of: int) -> list[Lateness]:
        return [each for each in series[of] if each.excess >= max(4 * LEAST_S, 0.25 * each.period)]

    own, everything = pauses(rank), series[rank]
    lost = sum(each.excess for each in own)
    if len(own) < 4 or lost < max(
        0.08 * sum(e.period for e in everything), LEAST_S * len(everything)
    ):
        return None
    if lost < 4 * median(
        sum(each.excess for each in pauses(other)) for other in series if other != rank
    ):
        return None
    finding = _describe(run, rank, own, everything, recurring=True)
    return finding if finding and finding.cause != "other" else None  # rank 0 logs and evaluates


def _describe(
    run: Run,
    rank: int,
    late: list[Lateness],
    everything: list[Lateness],
    *,
    recurring: bool = False,
) -> Finding | None:
    pairs = [
        (run.ranks[rank].rows[each.step], run.ranks[each.peer].rows[each.step]) for each in late
    ]
    excess = median(each.excess for each in late)
    waited = median(_period(peer) - sum(peer.own) for _, peer in pairs)
    if excess < LEAST_S or waited < excess / 3:
        return None  # slower, but nobody waits for it
    by_cause = [
        (median(own.own[i] - peer.own[i] for own, peer in pairs), i)
        for i in range(len(names.CAUSES))
    ]
    explained, index = max(by_cause)
    throughout = len(late) >= 0.8 * len(everything)
    if not throughout and len(late) < _FEW_STEPS and explained < excess / 2:
        return None  # a few delays in no one place are a busy host's noise
    cause = names.CAUSES[index]
    share = excess / median(each.period for each in late)
    place = {"gc": "garbage collection", "other": "work outside the phases"}.get(cause, cause)
    when, whole = "a step", "step time"
    if recurring:
        share = sum(each.excess for each in late) / sum(each.period for each in everything)
        when = f"in {len(late)} of {len(everything)} steps"
    elif not throughout:
        whole = "those steps' time"
        ongoing = late[-1].step >= everything[-2].step
        when += f" from step {late[0].step} " + ("on" if ongoing else f"to step {late[-1].step}")
    times = [words.seconds(median(pair[side].own[index] for pair in pairs)) for side in (0, 1)]
    typical = min(
        late, key=lambda each: (each.step not in run.timelines, abs(each.excess - excess))
    )
    return Finding(
        "straggler",
        [rank],
        hosts(run, [rank]),
        cause,
        f"{who(run, [rank])} is a straggler: it loses {words.seconds(excess)} {when}, "
        f"mainly in {place}, which costs {share:.0%} of {whole}.",
        _ADVICE[cause],
        [
            f"It spends {times[0]} in {place}, where a typical peer spends {times[1]}.",
            f"It was late in {sum(each.counts for each in late)} of the {len(everything)} steps compared.",
            f"Peers wait {words.seconds(waited)} in collectives in such a step, and it waits "
            f"{words.seconds(fmean(max(_period(own) - sum(own.own), 0) for own, _ in pairs))}.",
        ],
        typical.step,
        details={
            "share": share,
            "seconds_per_step": excess,
            "steps": len(late),
            "first_step": late[0].step,
        },
    )


def _period(row: Row) -> float:
    return row.duration + row.gap
