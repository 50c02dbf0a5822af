"""The tape, on which the job's threads write what they do, and from which our thread takes it.

model/sites.py says what an entry is. It is a list and not a ring of a fixed size, since then a site
needs no table to be looked up in, and memory is used only while our thread is behind.
"""

from __future__ import annotations

import threading
from typing import Any

from torch_otel.capture import guard
from torch_otel.capture.black_box import BlackBox
from torch_otel.model.records import SAID_ONCE, Failure, News, Record, Thread
from torch_otel.model.sites import NEWS, RECORD, WIDTH, Began, Entries, Finished, Overflowed

MOST_ENTRIES = 400_000
_MOST_SITES = 4096


class Tape:
    """Any thread may write, and never waits. Only one at a time takes."""

    def __init__(self) -> None:
        self.entries: Entries = []
        self.black_box: BlackBox | None = None
        """A copy of its tail that outlives the process. Only where a launcher will read it."""
        self.is_closed = False
        self._room = MOST_ENTRIES * WIDTH
        self._cutting = threading.Lock()

    def write(self, site: object, time: float, since: float = 0.0, detail: object = None) -> None:
        entries = self.entries
        entries += site, time, since, detail  # in one go, so threads can't mix their entries
        if (box := self.black_box) is not None:
            box.note(site, since, detail)
        if len(entries) > self._room:
            self._make_room()

    def add(self, record: Record) -> None:
        self.write(NEWS if isinstance(record, News) else RECORD, 0.0, 0.0, record)

    def finish(self, began: Began, time: float, error: BaseException | None) -> None:
        if error is None:
            self.write(began.site, time, began.time)
        else:
            self.add(Finished(began, time, Failure.of(error)))

    def take(self) -> Entries:
        if not self._cutting.acquire(
            timeout=1
        ):  # a signal's handler has interrupted a cut, to flush
            return []
        try:
            taken = self.entries.copy()
            del self.entries[: len(taken)]
        finally:
            self._cutting.release()
        return taken

    def close(self) -> None:
        """Keep nothing from now on."""
        box, self.black_box, self.is_closed, self._room = self.black_box, None, True, 0
        self.entries.clear()
        if box is not None:
            box.stop_beating()

    def _make_room(self) -> None:
        """The oldest entries go, since a hang or a failure is explained from the newest."""
        if self.is_closed:
            self.entries.clear()
        elif self._cutting.acquire(blocking=False):
            try:
                if len(self.entries) > self._room:
                    self._drop(self._room // WIDTH // 8)
            finally:
                self._cutting.release()

    def _drop(self, count: int) -> None:
        details = self.entries[WIDTH - 1 : count * WIDTH : WIDTH]
        kept = [each for each in details if type(each) in SAID_ONCE][: count // 2]
        self.entries[: count * WIDTH] = [
            value for record in (*kept, Overflowed()) for value in (RECORD, 0.0, 0.0, record)
        ]
        guard.dropped["records"] += count - len(kept)


class Sites(dict[tuple[Any, ...], Any]):
    """One thread's. `sites[WorkSite, "phase", "forward"]` is the same object each time."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        if len(self) >= _MOST_SITES:  # as where each call has another size
            self.clear()
        site = self[key] = key[0](self._thread, *key[1:])
        return site
