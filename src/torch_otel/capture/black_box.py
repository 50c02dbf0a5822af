"""A rank's last doings and its heartbeat, in a small mapped file that outlives any death.

A write is a copy into memory, so it has happened before the backend can abort the process.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch_otel.model import records
from torch_otel.model.records import Record, Thread

_SLOTS, _LONGEST_TEXT, _LONGEST_DETAIL, _MOST_TEXTS = 2048, 136, 40, 4096
_HEADER = struct.Struct("<qd")
"""A count of our thread's turns, which is 0 when there are to be no more, and the stall timeout."""
_ENTRY = struct.Struct(f"<qqq{_LONGEST_TEXT}s")
"""Its place among all entries, from 1, two numbers, and words with a newline between them."""
_SIZE = _HEADER.size + _SLOTS * _ENTRY.size


class Entry(NamedTuple):
    """One thing that the rank did.

    | `words` | `first` | `second` |
    |---|---|---|
    | `call`, operation, group, dtype, sparse, origin, driving thread, detail | Sequence | Size |
    | `rejected` | | |
    | `fetched`, whether the loader had ended | Epoch | Batches given |
    | `began` or `finished`, kind, name | | |
    | `step`, whether it extends the last, whether it was only shadowed | Number | |
    | `sign`, which | | |

    An empty word is false.
    """

    words: list[str]
    first: int
    second: int


class BlackBox:
    """The job's threads note records, and our thread beats. Raises `OSError` as it is made."""

    def __init__(self, path: Path) -> None:
        path.unlink(
            missing_ok=True
        )  # to empty a file that is mapped would be a SIGBUS for its owner
        with path.open("x+b") as file:
            file.write(bytes(_SIZE))  # or a full disk would be a SIGBUS at the first call
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _SIZE)
        self._texts: dict[tuple[object, ...], bytes] = {}
        self._entries = self._beats = 0
        self._driver: Thread | None = None
        self.noting: dict[type[Record], Callable[[Any], None]] = {
            records.Issued: self._issued,
            records.Renumbered: self._renumbered,
            records.Fetched: self._fetched,
            records.Began: lambda record: self._work("began", record),
            records.Finished: lambda record: (
                None if record.failure else self._work("finished", record.began)
            ),
            records.Position: self._moved,
            records.StepEnded: lambda r: self._write(("step", r.extends, r.joined), r.number),
            records.Sign: lambda record: self._write(("sign", record.of)),
        }
        """What to do with each kind of record that it keeps."""

    def beat(self, stall_timeout: float) -> None:
        self._beats += 1
        _HEADER.pack_into(self._memory, 0, self._beats, stall_timeout)

    def stop_beating(self) -> None:
        _HEADER.pack_into(self._memory, 0, 0, 0.0)

    def _issued(self, record: records.Issued) -> None:
        call, drives = record.request, record.thread is self._driver
        words = "call", call.name, record.group.name, call.dtype, call.sparse, call.origin
        self._write((*words, drives, call.detail), record.sequence, call.size)

    def _moved(self, record: records.Position) -> None:
        self._driver = record.thread

    def _renumbered(self, record: records.Renumbered) -> None:
        if not record.sequence:
            self._write(("rejected",))

    def _fetched(self, record: records.Fetched) -> None:
        if record.epoch is not None and record.thread is self._driver:
            self._write(("fetched", record.at_end), record.epoch, record.given)

    def _work(self, what: str, began: records.Began) -> None:
        if began.kind != "wait" and began.thread is self._driver:
            self._write((what, began.kind, began.name))

    def _write(self, words: tuple[object, ...], first: int = 0, second: int = 0) -> None:
        if (text := self._texts.get(words)) is None:
            if len(self._texts) >= _MOST_TEXTS:
                self._texts.clear()
            text = self._texts[words] = "\n".join(map(_word, words)).encode(errors="replace")
        count = self._entries = self._entries + 1
        _ENTRY.pack_into(
            self._memory, _HEADER.size + count % _SLOTS * _ENTRY.size, count, first, second, text
        )


def heartbeat(contents: bytes) -> tuple[int, float]:
    beats, stall_timeout = _HEADER.unpack_from(contents.ljust(_HEADER.size, b"\0"))
    return beats, stall_timeout


def entries(contents: bytes) -> list[Entry]:
    """Oldest first."""
    found = sorted(_ENTRY.iter_unpack(contents.ljust(_SIZE, b"\0")[_HEADER.size : _SIZE]))
    return [
        Entry(text.rstrip(b"\0").decode(errors="replace").split("\n"), first, second)
        for count, first, second, text in found
        if count
    ]


def _word(value: object) -> str:
    if isinstance(value, tuple):
        return f"{value[0]}\n{str(value[1])[-_LONGEST_DETAIL:]}"
    return "" if value is None or value is False else str(value).removeprefix("torch.")
