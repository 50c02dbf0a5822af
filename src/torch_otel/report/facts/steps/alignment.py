"""Lines ranks' steps up by the collectives that they share.

Each rank counts its own steps, and the counts can part: a rank that skips an optimizer step merges
two steps into one, and a rank that trains something alone has extra steps. Two steps with the same
anchor ended with the same collective, so they are the same step whatever their numbers.

Only equal anchors are evidence. Ranks may anchor on different groups, or end a step one collective
apart, and such steps keep the offset that the steps around them have.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

import numpy as np

from torch_otel.model.step_table import COLUMNS
from torch_otel.report.arrays import Array
from torch_otel.report.collected.rank_steps import RankSteps, Rows

Anchor = tuple[int, int]
"""The group and sequence number of a step's last collective on its largest group."""


class Numbering:
    """Turns one rank's own step numbers into those that all ranks share.

    It is known at the steps that were matched with a peer's. Both numbers rise together, so no two
    steps get the same one. With no match, a rank's own numbers stand.
    """

    def __init__(self) -> None:
        # All ranks agree on the moment before their first step.
        self._own, self._offsets = [-1], [0]

    @property
    def last_match(self) -> tuple[int, int]:
        """Its own number and its shared one."""
        return self._own[-1], self._own[-1] + self._offsets[-1]

    def match(self, own: int, shared: int) -> None:
        self._own.append(own)
        self._offsets.append(shared - own)

    def shared(self, own: int) -> int | None:
        """None for a step between two matches whose offsets differ: it could follow either."""
        if len(self._own) == 1:
            return own
        before, after, is_match = self._around(np.array([own]))
        return own + int(after[0]) if is_match[0] or before[0] == after[0] else None

    def nearest(self, own: Array) -> Array:
        """The same, with a guess for those."""
        return np.asarray(own + self._around(own)[1])

    def renumbered(self, steps: RankSteps) -> Rows:
        """A step that took in several of its peers' would look slow, and counts as unmeasured."""
        singles, rolled = steps.singles, steps.roll_ups()
        if any(self._offsets):
            before, after, is_match = self._around(singles.first)
            values = singles.sums.copy()
            values[is_match & (after > before), COLUMNS.index("unmeasured")] = 1
            singles = Rows.singles(singles.first + after, values).pick(is_match | (before == after))
            # Roll-ups can only move by whole lengths, or they would overlap all their peers'.
            length = (rolled.last - rolled.first).max(initial=0) + 1
            by = round(self._offsets[1] / length) * length
            rolled = rolled._replace(first=rolled.first + by, last=rolled.last + by)
        return Rows.joined(rolled.pick(rolled.first >= 0), singles)

    def _around(self, own: Array) -> tuple[Array, Array, Array]:
        """The offsets before each step and from it on, and whether it is a match itself."""
        index, last = np.searchsorted(self._own, own), len(self._own) - 1
        offsets = np.array(self._offsets)
        is_match = np.array(self._own)[index.clip(max=last)] == own
        return offsets[(index - 1).clip(0)], offsets[index.clip(max=last)], is_match


def line_up(ranks: Mapping[int, RankSteps]) -> dict[int, Numbering]:
    numberings = {rank: Numbering() for rank in ranks}
    holders, order = ({}, []) if _agree(ranks) else _shared_anchors(ranks)
    for anchor in order:
        # Steps that some rank took alone don't count, so the rank that took fewest sets the number.
        # But a step that communicated on this group does count, even if a peer merged it away.
        by_all_steps, by_anchored_steps = [], []
        for rank, (own, anchored) in holders[anchor].items():
            last_own, last_shared = numberings[rank].last_match
            by_all_steps.append(last_shared + own - last_own)
            by_anchored_steps.append(last_shared + anchored)
        shared = max(min(by_all_steps), *by_anchored_steps)
        for rank, (own, _) in holders[anchor].items():
            numberings[rank].match(own, shared)
    return numberings


def _agree(ranks: Mapping[int, RankSteps]) -> bool:
    """Whether equal anchors have equal numbers, as nearly always."""
    listed = (np.c_[each.anchors, each.singles.first] for each in ranks.values())
    known = np.concatenate([np.zeros((0, 3), int), *listed])
    known = known[known[:, 1] > 0]
    differs = np.diff(known[np.lexsort(known.T[1::-1])], axis=0) != 0
    return not (differs[:, 2] & ~differs[:, :2].any(1)).any()


def _shared_anchors(
    ranks: Mapping[int, RankSteps],
) -> tuple[dict[Anchor, dict[int, tuple[int, int]]], list[Anchor]]:
    """The anchors that several ranks have, and an order of them that is every rank's order.

    For each anchor and rank it gives the rank's step, and how many of its steps were anchored on
    that group since its previous shared anchor, this step included.
    """
    first_steps = {rank: _first_steps(own) for rank, own in ranks.items()}
    counts = Counter(anchor for steps in first_steps.values() for anchor in steps)
    holders: dict[Anchor, dict[int, tuple[int, int]]] = defaultdict(dict)
    earlier: dict[Anchor, set[Anchor]] = defaultdict(set)
    for rank, steps in first_steps.items():
        previous: list[Anchor] = []
        groups: list[int] = []
        for anchor, step in steps.items():
            groups.append(anchor[0])
            if counts[anchor] > 1:
                holders[anchor][rank] = step, groups.count(anchor[0])
                earlier[anchor].update(previous)
                previous, groups = [anchor], []
    try:
        return holders, list(TopologicalSorter(earlier).static_order())
    except CycleError:  # ranks disagree on which came first, so their anchors prove nothing
        return {}, []


def _first_steps(own: RankSteps) -> dict[Anchor, int]:
    """The first step that has each anchor, in the order of the steps."""
    steps: dict[Anchor, int] = {}
    for step, (group, sequence) in zip(
        own.singles.first.tolist(), own.anchors.tolist(), strict=True
    ):
        if sequence:
            steps.setdefault((group, sequence), step)
    return steps
