"""Lines ranks' steps up by the collectives that they share.

Each rank counts its own steps, and the counts can part: a rank that skips an optimizer step merges
two steps into one, and a rank that trains something alone has extra steps. Two steps with the same
anchor ended with the same collective, so they are the same step whatever their numbers.

Only equal anchors are evidence. Ranks may anchor on different groups, or end a step one collective
apart, and such steps keep the offset that the steps around them have.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from torch_otel.report.collected.run import Anchor, Row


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
        index = bisect_left(self._own, own)
        if index == len(self._own):
            return own + self._offsets[-1]
        if self._own[index] == own or self._offsets[max(index - 1, 0)] == self._offsets[index]:
            return own + self._offsets[index]
        return None

    def comparable(self, rows: dict[int, Row]) -> dict[int, Row]:
        """By shared number. A step that took in several of its peers' would look slow, and is left out."""
        if not any(self._offsets):
            return rows
        jumps = zip(self._own[1:], pairwise(self._offsets), strict=True)
        merged = {own for own, (before, after) in jumps if after > before}
        return {
            step: row
            for own, row in rows.items()
            if own not in merged and (step := self.shared(own)) is not None
        }


def line_up(rows: Mapping[int, Mapping[int, Row]]) -> dict[int, Numbering]:
    """A numbering for each rank, given its rows by its own step numbers."""
    numberings = {rank: Numbering() for rank in rows}
    holders, order = _shared_anchors(rows)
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


def _shared_anchors(
    rows: Mapping[int, Mapping[int, Row]],
) -> tuple[dict[Anchor, dict[int, tuple[int, int]]], list[Anchor]]:
    """The anchors that several ranks have, and an order of them that is every rank's order.

    For each anchor and rank it gives the rank's step, and how many of its steps were anchored on
    that group since its previous shared anchor, this step included.
    """
    first_steps = {rank: _first_steps(own) for rank, own in rows.items()}
    counts = Counter(anchor for steps in first_steps.values() for anchor in steps)
    holders: dict[Anchor, dict[int, tuple[int, int]]] = defaultdict(dict)
    earlier: dict[Anchor, set[Anchor]] = defaultdict(set)
    for rank, steps in first_steps.items():
        previous: list[Anchor] = []
        groups: list[str] = []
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


def _first_steps(rows: Mapping[int, Row]) -> dict[Anchor, int]:
    """The first step that has each anchor, in the order of the steps."""
    steps: dict[Anchor, int] = {}
    for step in sorted(rows):
        if (anchor := rows[step].anchor) is not None:
            steps.setdefault(anchor, step)
    return steps
