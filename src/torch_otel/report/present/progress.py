"""Progress on standard error, for reads that take long enough to need it."""

from __future__ import annotations

import sys
from time import monotonic

import rich.progress
from rich.console import Console

_WIDTH = 30


class Progress:
    """A context manager that shows a bar in a terminal, and erases it at the end.

    A pipe or a log gets a plain line every two seconds, with no escape codes. A quick read shows
    nothing at all.
    """

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = None
        if sys.stderr.isatty() and console.is_interactive:
            self._bar = rich.progress.Progress(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("reading", total=1)
        self._every_s = 2.0 if self._bar is None else 0.2
        self._due = monotonic() + self._every_s

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None and self._bar.live.is_started:
            self._bar.stop()

    def update(self, done: int, total: int) -> None:
        if not total or monotonic() < self._due:
            return
        self._due, share = monotonic() + self._every_s, min(done / total, 1.0)
        if self._bar is None:
            line = f"reading [{'#' * round(share * _WIDTH):{_WIDTH}}] {share:4.0%}"
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.start()
            self._bar.update(self._task, completed=share, refresh=True)
