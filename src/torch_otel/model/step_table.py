"""The step table: a row for each rank and step. It is what every verdict on speed rests on.

Rows travel in blocks. A block is a JSON object with a list for each column, and times are whole
microseconds. A column whose values are all the same is that one value, and one of zeros is left out.

A roll-up is a row for a range of steps, with each column's sum, and its maximum as `max_<column>`.
Its range begins on a multiple of its length, so ranks' ranges line up though they never talk.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from torch_otel.model import names

TICKS_A_SECOND = 1_000_000

PARTS = (*names.OWN_TIME, *names.PAUSES, "unknown")
"""They add up to the step and the gap before it. An unmeasured step is all `unknown`."""
DETAILS = ("gap", "preparing", "first_batch", "device_idle", "queued", "loading", "rollout_wait")
"""More times, which overlap the parts. docs/reference/telemetry.md says what each is."""
ITEMS = ("samples", "tokens")
COUNTS = ("steps", "unmeasured", "on_device", *ITEMS)
COLUMNS = (*PARTS, *DETAILS, *COUNTS)

_Whole = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Column = list[_Whole] | _Whole


class Block(msgspec.Struct, gc=False, kw_only=True):
    """Some rows of one rank. What `decode` gives also has a field for each column and maximum."""

    format: int
    run: str = ""
    """This and the next two are only in files. On a span, they are the span's."""
    attempt: str = ""
    rank: int = 0
    step: list[_Whole]
    last: list[_Whole] | None = None
    """Only roll-ups have it."""
    group: list[str] | str = ""
    sequence: _Column = 0
    """With `group`, the step's last collective on its largest group, by which ranks are lined up."""

    def check(self) -> None:
        """Raises `ValueError` unless it holds single steps, and every column is as long as they are."""
        if self.last is not None:
            raise ValueError("a span's block holds roll-ups")
        for name in (*COLUMNS, "group", "sequence"):
            self.column(name)

    def column(self, name: str) -> list[Any]:
        """Raises `ValueError` if it is too long or too short."""
        values = getattr(self, name)
        if type(values) is not list:
            return [values] * len(self.step)
        if len(values) != len(self.step):
            raise ValueError(f"{name} has {len(values)} values for {len(self.step)} steps")
        return values


_FullBlock: Any = msgspec.defstruct(
    "Block",
    [(name, _Column, int(name == "steps")) for name in (*COLUMNS, *(f"max_{c}" for c in COLUMNS))],
    bases=(Block,),
    gc=False,
    kw_only=True,
)
_decode = msgspec.json.Decoder(_FullBlock).decode


def encode(columns: Mapping[str, Sequence[int] | Sequence[str]], **owner: str | int) -> bytes:
    """`columns` has `step`, with at least one row."""
    block: dict[str, object] = {"format": names.FORMAT_VERSION, **owner}
    for name, values in columns.items():
        if name in ("step", "last") or len(set(values)) > 1:
            block[name] = values
        elif values[0]:
            block[name] = values[0]
    return json.dumps(block, separators=(",", ":")).encode()


def decode(text: str | bytes) -> Block:
    """Raises `ValueError`, which names the column."""
    try:
        block: Block = _decode(text)
    except msgspec.DecodeError:  # it refuses a name with a lone surrogate, which Python reads
        return from_object(json.loads(text))
    return block


def from_object(fields: Mapping[str, Any]) -> Block:
    """The same for a block that has been parsed already."""
    block: Block = msgspec.convert(fields, _FullBlock)
    return block


def ticks(seconds: float) -> int:
    return round(seconds * TICKS_A_SECOND) if seconds > 0 else 0


def all_ticks(seconds: Sequence[float]) -> list[int]:
    return [round(each * TICKS_A_SECOND) if each > 0 else 0 for each in seconds]
