"""The tape's tail and a heartbeat, in a small mapped file that outlives any death.

A write is a copy into memory, so it has happened before the backend can abort the process.
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from torch_otel.model.records import Sign, Thread
from torch_otel.model.sites import (
    RECORD,
    STEP,
    CallSite,
    FetchSite,
    Finished,
    PositionSite,
    Renumbered,
    WorkSite,
)

_SLOTS, _LONGEST_TEXT, _LONGEST_DETAIL, _MOST_TEXTS = 2048, 136, 40, 4096
_HEADER = struct.Struct("<qd")
"""A count of our thread's turns, which is 0 when there are to be no more, and the stall timeout."""
_ENTRY = struct.Struct(f"<qqq{_LONGEST_TEXT}s")
"""Its place among all entries, from 1, two numbers, and words with a newline between them."""
_FIRST, _WIDTH, _pack = _HEADER.size, _ENTRY.size, _ENTRY.pack_into
_SIZE = _FIRST + _SLOTS * _WIDTH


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
    """The job's threads note entries, and our thread beats. Raises `OSError` as it is made."""

    def __init__(self, path: Path) -> None:
        path.unlink(
            missing_ok=True
        )  # to empty a file that is mapped would be a SIGBUS for its owner
        with path.open("x+b") as file:
            file.write(bytes(_SIZE))  # or a full disk would be a SIGBUS at the first call
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _SIZE)
        self._texts: dict[object, bytes] = {}
        """Each site is put into words once."""
        self._entries = self._beats = 0
        self._driver: Thread | None = None

    def beat(self, stall_timeout: float) -> None:
        self._beats += 1
        _HEADER.pack_into(self._memory, 0, self._beats, stall_timeout)

    def stop_beating(self) -> None:
        _HEADER.pack_into(self._memory, 0, 0, 0.0)

    def note(self, site: Any, since: float, detail: Any) -> None:
        """Takes an entry of the tape, and keeps it if it is of a kind that `Entry` lists."""
        kind = type(site)
        if kind is CallSite:
            if not since:
                self._write(self._texts.get(site) or self._of_call(site), detail, site.request.size)
        elif kind is WorkSite:
            if site.kind != "wait" and site.thread is self._driver:
                self._write(self._text("finished" if since else "began", site.kind, site.name))
        elif kind is FetchSite:
            if site.epoch is not None and site.thread is self._driver:
                self._write(self._text("fetched", site.at_end), site.epoch, detail[0])
        elif kind is PositionSite:
            if site.driver is not self._driver:
                self._driver = site.driver
                self._texts.clear()
        elif site is STEP:
            self._write(self._text("step", detail.extends, detail.joined), detail.number)
        elif site is RECORD:
            self._note_record(detail)

    def _note_record(self, record: object) -> None:
        if type(record) is Sign:
            self._write(self._text("sign", record.of))
        elif type(record) is Renumbered and not record.sequence:
            self._write(self._text("rejected"))
        elif type(record) is Finished and not record.failure:
            self.note(record.began.site, record.began.time, None)

    def _of_call(self, site: CallSite) -> bytes:
        call, drives = site.request, site.thread is self._driver
        words = "call", call.name, site.group.name, call.dtype, call.sparse, call.origin
        return self._remember(site, (*words, drives, call.detail))

    def _text(self, *words: object) -> bytes:
        return self._texts.get(words) or self._remember(words, words)

    def _remember(self, key: object, words: tuple[object, ...]) -> bytes:
        if len(self._texts) >= _MOST_TEXTS:
            self._texts.clear()
        text = self._texts[key] = "\n".join(map(_word, words)).encode(errors="replace")
        return text

    def _write(self, text: bytes, first: int = 0, second: int = 0) -> None:
        count = self._entries = self._entries + 1
        _pack(self._memory, _FIRST + count % _SLOTS * _WIDTH, count, first, second, text)


def heartbeat(contents: bytes) -> tuple[int, float]:
    beats, stall_timeout = _HEADER.unpack_from(contents.ljust(_HEADER.size, b"\0"))
    return beats, stall_timeout


def entries(contents: bytes) -> list[Entry]:
    """Oldest first."""
    found = sorted(_ENTRY.iter_unpack(contents.ljust(_SIZE, b"\0")[_FIRST:_SIZE]))
    return [
        Entry(text.rstrip(b"\0").decode(errors="replace").split("\n"), first, second)
        for count, first, second, text in found
        if count
    ]


def _word(value: object) -> str:
    if isinstance(value, tuple):
        return f"{value[0]}\n{str(value[1])[-_LONGEST_DETAIL:]}"
    return "" if value is None or value is False else str(value).removeprefix("torch.")
