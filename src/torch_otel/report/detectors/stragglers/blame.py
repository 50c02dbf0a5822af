"""Finds ranks that others wait for: those with spells that nothing else explains."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.detectors.stragglers import planned_delay, wording
from torch_otel.report.detectors.stragglers.delay import Delay
from torch_otel.report.detectors.stragglers.spells import Lateness, Spell
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import lateness
from torch_otel.report.facts.steps.table import Table


def find(analysis: Analysis) -> list[Finding]:
    """A rank and cause are in one finding, with those that are slow alike. The costliest come first."""
    worst: dict[tuple[int, str], Delay] = {}
    for peers in lateness.groups(analysis):
        for delay in _delays(analysis, peers):
            if delay.cause in names.COMPUTE and analysis.run.unseen_communication:
                continue  # it may only be waiting
            key = delay.rank, delay.cause
            worst[key] = max(worst.get(key, delay), delay, key=lambda each: each.cost)
    all_slow = {rank for rank, _ in worst}
    return [
        planned_delay.explain(analysis, wording.finding(analysis, same, all_slow))
        for same in sorted(_alike(analysis, list(worst.values())), key=lambda same: -same[0].cost)
    ]


def _delays(analysis: Analysis, peers: Table) -> Iterator[Delay]:
    later = {rank for rank in peers.ranks if analysis.layout.stages.get(rank)}
    if 0 < len(later) < len(peers.ranks):
        # A first stage computes no gradient for its input, so it is no yardstick for the others.
        yield from (each for each in _among(analysis, peers) if each.rank not in later)
        peers = peers.only(later)
    if len(peers.ranks) > 1 and len(peers):
        yield from _among(analysis, peers)


def _among(analysis: Analysis, table: Table) -> Iterator[Delay]:
    found = Lateness(table, analysis.run.world_size)
    by_place = dict(found.spells())
    healthy = [rank for place, rank in enumerate(table.ranks) if place not in by_place]
    for place, spells in by_place.items():
        others = healthy or table.ranks[:place] + table.ranks[place + 1 :]
        peers = others[:: len(others) // words.MANY + 1]
        by_cause: dict[str, list[Spell]] = defaultdict(list)
        for spell in spells:
            if _is_its_own_doing(part := Delay(found, place, peers, [spell])):
                by_cause[part.cause].append(spell)
        delays = (Delay(found, place, peers, each) for each in by_cause.values())
        yield from filter(_matters, delays)


def _is_its_own_doing(delay: Delay) -> bool:
    if not delay.typical("waiting")[1] >= thresholds.WAITED_SHARE * delay.excess:
        return False  # it is slower, but nobody waits for it
    if delay.is_recurring and delay.cause == "other":
        return False  # rank 0 logs and evaluates now and then
    if delay.is_queued or delay.excess < delay.floor:
        return False
    # Of equally slow loaders, only the one that has no batches in hand makes its rank wait.
    loading, peers_loading = delay.means("loading")
    own, peers_own = delay.means("own")
    is_paced = delay.cause == "data" and loading > max(peers_own, thresholds.EXPLAINED_SHARE * own)
    return not (is_paced and loading - peers_loading < delay.floor)


def _matters(delay: Delay) -> bool:
    """A few late steps that have passed are not worth a finding, however sure we are of them."""
    return (
        max(spell.evidence for spell in delay.found) >= thresholds.LASTING
        or delay.steps * thresholds.LASTING >= delay.compared.steps
        or (delay.is_active and delay.late_lately >= 2 * thresholds.RECURRING)
    )


def _alike(analysis: Analysis, delays: list[Delay]) -> Iterator[list[Delay]]:
    """Sets with one cause, the costliest first in each. A few that differ much in size stay apart."""
    by_cause: dict[tuple[str, bool, bool], list[Delay]] = defaultdict(list)
    for delay in sorted(delays, key=lambda delay: -delay.cost):
        planned = planned_delay.is_the_cause(analysis, delay.rank, delay.cause)
        by_cause[delay.cause, delay.is_recurring, planned].append(delay)
    for same in by_cause.values():
        sets = [same[:1]]
        for delay in same[1:]:
            if len(same) >= words.FEW or delay.resembles(sets[-1][0]):
                sets[-1].append(delay)
            else:
                sets.append([delay])
        yield from sets
