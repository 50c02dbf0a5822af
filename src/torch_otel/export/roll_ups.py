"""Sums and maxima of all of a rank's steps, in ranges that double in length so as to stay few."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from torch_otel.model import step_table
from torch_otel.model.step_table import COLUMNS, Block

_MOST_ROWS = 2048
_WAYS: dict[str, Callable[[tuple[int, int]], int]] = {
    "step": min,
    "last": max,
    **dict.fromkeys(COLUMNS, sum),
    **{f"max_{c}": max for c in COLUMNS},
}


class RollUps:
    """Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._length = 8
        self._rows: dict[int, dict[str, int]] = {}
        """By first step over length. A row lacks the columns that are 0."""

    def add(self, block: Block) -> None:
        columns = {name: block.column(name) for name in COLUMNS if getattr(block, name)}
        end = 0
        for key, group in groupby(block.step, lambda step: step // self._length):
            steps = list(group)
            start, end = end, end + len(steps)
            row = {"step": steps[0], "last": steps[-1]}
            for name, values in columns.items():
                row[name], row[f"max_{name}"] = sum(values[start:end]), max(values[start:end])
            self._merge(key, row)
        while len(self._rows) > _MOST_ROWS:
            self._double()

    def encoded(self, most_bytes: int, **owner: str | int) -> bytes:
        """It gives up resolution until it fits."""
        while True:
            rows = [row for _, row in sorted(self._rows.items())]
            used = filter(set().union(*rows).__contains__, _WAYS)
            text = step_table.encode({n: [row.get(n, 0) for row in rows] for n in used}, **owner)
            if len(text) < most_bytes or len(rows) == 1:
                return text
            self._double()

    def _double(self) -> None:
        rows, self._rows, self._length = self._rows, {}, self._length * 2
        for key, row in rows.items():
            self._merge(key // 2, row)

    def _merge(self, key: int, more: dict[str, int]) -> None:
        row = self._rows.setdefault(key, {})
        for name, value in more.items():
            row[name] = _WAYS[name]((row[name], value)) if name in row else value
