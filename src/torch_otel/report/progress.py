"""A progress bar on standard error, for reads that take long enough to need one."""

from __future__ import annotations

import sys
from time import monotonic

_WIDTH = 30


class Progress:
    def __init__(self, total_bytes: int) -> None:
        self._total, self._before, self._current = total_bytes, 0, 0
        self._terminal = sys.stderr.isatty()
        self._every_s = 0.2 if self._terminal else 2.0  # a log gets a line now and then
        self._due = monotonic() + self._every_s
        self._shown = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shown and self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def next_file(self) -> None:
        self._before, self._current = self._before + self._current, 0

    def update(self, bytes_of_this_file: int) -> None:
        self._current = bytes_of_this_file
        if self._total and monotonic() >= self._due:
            self._due, self._shown = monotonic() + self._every_s, True
            share = min((self._before + self._current) / self._total, 1.0)
            bar = f"reading [{'#' * round(share * _WIDTH):{_WIDTH}}] {share:4.0%}"
            print(bar, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)
