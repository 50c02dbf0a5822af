"""The numbers by which the members of a group know the same call."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.model.records import Group, Request


class Sequences:
    """Numbers one group's calls as every member does. Transfers count apart, by direction and peer.

    The backend requires that threads take turns on a group, so this needs no lock.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_shared = len(group.ranks) > 1
        self.collectives = 0
        self._transfers: dict[tuple[str, int], int] = {}

    def next(self, request: Request) -> int:
        if request.name in names.TRANSFERS:
            return self.next_transfer(request.name, request.peer)
        self.collectives += 1
        return self.collectives

    def next_transfer(self, direction: str, peer: int | None) -> int:
        if peer is None:
            return 0
        number = self._transfers[direction, peer] = self._transfers.get((direction, peer), 0) + 1
        return number
