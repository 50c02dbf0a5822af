"""Sums and maxima of all of a rank's steps, in ranges that double in length so as to stay few."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from itertools import groupby

from torch_otel.model import step_table
from torch_otel.model.step_table import COLUMNS, Block

MOST_ROWS = 2048
_WAYS: dict[str, Callable[[Sequence[int]], int]] = {
    "step": min,
    "last": max,
    **dict.fromkeys(COLUMNS, sum),
    **{f"max_{name}": max for name in COLUMNS},
}
_PLACES = {name: place for place, name in enumerate(_WAYS)}
_LARGEST = 2**62
_MOST_GAPS = 256


class RollUps:
    """Only one thread may use it at a time. Steps that come twice count once."""

    def __init__(self, most_rows: int = MOST_ROWS) -> None:
        self._most_rows, self._length = most_rows, 8
        self._rows: dict[int, array[int]] = {}
        """By first step."""
        self._seen: list[range] = []

    def add(self, block: Block) -> None:
        """Of single steps, or the roll-ups that `encoded` gave to an earlier process."""
        if not block.step or any(block.step[0] in each for each in self._seen):
            return
        self._note(range(block.step[0], (block.last or block.step)[-1] + 1))
        columns = {name: block.column(name) for name in _WAYS if getattr(block, name)}
        if block.last:
            longest = max(last - first for first, last in zip(block.step, block.last, strict=True))
            while self._length <= longest:
                self._double()
        else:
            columns |= {f"max_{name}": columns[name] for name in columns if name != "step"}
            columns["last"] = block.step
        end = 0
        for key, steps in groupby(block.step, self._first_of):
            start, end = end, end + len(list(steps))
            self._merge(
                key, {name: _WAYS[name](values[start:end]) for name, values in columns.items()}
            )
        while len(self._rows) > self._most_rows:
            self._double()

    def encoded(self, most_bytes: int, **owner: str | int) -> bytes:
        """It gives up resolution until it fits."""
        while True:
            rows = [row for _, row in sorted(self._rows.items())]
            text = step_table.encode(
                dict(zip(_WAYS, zip(*rows, strict=True), strict=True)), **owner
            )
            if len(text) < most_bytes or self._length > max(self._rows):
                return text
            self._double()

    def _first_of(self, step: int) -> int:
        """The first ranges stay short, which keeps warm-up apart from the steps that are judged."""
        return step - step % self._length if step >= self._length else 1 << step.bit_length() >> 1

    def _note(self, steps: range) -> None:
        if self._seen and self._seen[-1].stop == steps.start:
            steps = range(self._seen.pop().start, steps.stop)
        self._seen = [*self._seen[-_MOST_GAPS:], steps]

    def _double(self) -> None:
        rows, self._rows, self._length = self._rows, {}, self._length * 2
        for key, row in rows.items():
            self._merge(
                self._first_of(key),
                {
                    name: value
                    for name, value in zip(_WAYS, row, strict=True)
                    if value or name == "step"
                },
            )

    def _merge(self, key: int, more: dict[str, int]) -> None:
        if (row := self._rows.get(key)) is None:
            row = self._rows[key] = array("q", [more["step"]] + [0] * (len(_WAYS) - 1))
        for name, value in more.items():
            row[_PLACES[name]] = min(_WAYS[name]((row[_PLACES[name]], value)), _LARGEST)
