"""Counts a step's tokens and samples from what its embeddings were given."""

from __future__ import annotations

from math import prod

from torch_otel.capture.steps.batches import Size

Shape = tuple[int, ...]


class Embedded:
    """Positions and token types have tables too, so only one counts.

    That is the first to be used, unless it got one row for the next one's whole batch.
    """

    def __init__(self, table: Shape, ids: Shape) -> None:
        self._table, self._ids, self._is_settled = table, ids, ids[0] > 1
        self.size = Size(ids[0], prod(ids))

    def add(self, table: Shape, ids: Shape) -> None:
        if table == self._table:
            self.size = Size(self.size.samples + ids[0], self.size.tokens + prod(ids))
        elif not self._is_settled:
            self._is_settled = True
            is_square = ids == self._ids[1:] * 2  # relative positions
            if ids[1:] == self._ids[1:] and ids[0] > 1 and not is_square:
                self._table, self.size = table, Size(ids[0], prod(ids))
