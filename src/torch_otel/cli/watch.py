"""`torch-otel watch`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from torch_otel.cli import reading
from torch_otel.report import words
from torch_otel.report.errors import InputError, naming_wrong_types
from torch_otel.report.present import blocks
from torch_otel.report.present.live import View
from torch_otel.report.sources.reader import Reader

_EVERY_S = 2.0
_RESTARTS_WITHIN_S = 20.0
"""After a failure, torchrun may start the job again."""
_WIDTH = 80


class Watcher:
    """Reads what is new, and keeps the last view when a read fails."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.view: View | None = None
        self.problem = ""
        self._reading_notes: list[str] = []
        self._seen: tuple[str, int] | None = None
        self._heard_at = time.monotonic()
        self._earlier_attempt: str | None = None

    def wait_for_a_new_run(self) -> None:
        """If the newest has ended. A folder holds the last job's run while the next one starts."""
        if self.view and self.view.has_ended:
            self._earlier_attempt = self.view.report["attempt_id"]

    @property
    def _awaits_a_job(self) -> bool:
        return self.view is None or self.view.report["attempt_id"] == self._earlier_attempt

    @property
    def quiet_s(self) -> float:
        return time.monotonic() - self._heard_at

    @property
    def is_over(self) -> bool:
        if self._awaits_a_job or not (self.view and self.view.has_ended):
            return False
        failed = any(each["kind"] != "straggler" for each in self.view.report["findings"])
        return not failed or self.quiet_s > _RESTARTS_WITHIN_S

    def refresh(self) -> None:
        """Raises `InputError`."""
        self._reader.read()
        self.problem = ""
        if not self._reader.runs.starts:
            return
        loaded = self._reader.loaded()
        run, self._reading_notes = loaded.run, loaded.first_notes(1)
        if (run.attempt_id, run.spans + run.rows) != self._seen:
            # The job's clock may be off from ours, so it is asked only about the time before we began.
            age = 0.0 if self._seen else max(time.time() - run.end / 1e9, 0.0)
            self._seen, self._heard_at = (
                (run.attempt_id, run.spans + run.rows),
                time.monotonic() - age,
            )
            with naming_wrong_types(run.run_id):
                self.view = View(loaded)

    def screen(self, width: int) -> list[Text]:
        lines = list(self.view.screen(self.quiet_s, width)) if self.view else []
        return lines + [blocks.text(note, "yellow") for note in self._notes()]

    def line(self) -> str:
        seen = [self.view.line(self.quiet_s)] if self.view else []
        return " | ".join([*seen, *map(words.printable, self._notes())])

    def _notes(self) -> list[str]:
        if self.problem:
            return [self.problem]
        if self.view is None:
            return ["Waiting for the job's first spans."]
        if self._awaits_a_job:
            return ["That run had already ended. Waiting for a new one."]
        return [" ".join(self._reading_notes)] if self._reading_notes else []


def watch(arguments: argparse.Namespace) -> int:
    headers, lookback_s = dict(arguments.header), arguments.lookback * 86_400
    listed = reading.given_sources(arguments)
    reader = Reader(listed, arguments.run, headers, lookback_s, live=not arguments.once)
    watcher, terminal = Watcher(reader), reading.terminal()
    watcher.refresh()
    if arguments.once:
        reader.loaded()  # which says why, if there is no run
        reading.write(blocks.join(watcher.screen(terminal.width if terminal else _WIDTH), terminal))
        return 0
    if arguments.run is None:
        watcher.wait_for_a_new_run()
    with (
        _in_place(watcher, terminal)
        if terminal and terminal.is_interactive
        else _as_lines(watcher) as show
    ):
        show()
        while not watcher.is_over:
            time.sleep(_EVERY_S)
            try:
                watcher.refresh()
            except InputError as error:  # a server or a mount may come back
                watcher.problem = str(error)
            show()
    return 0


@contextlib.contextmanager
def _in_place(watcher: Watcher, terminal: Console) -> Iterator[Callable[[], None]]:
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with Live(console=terminal, auto_refresh=False, vertical_overflow="crop") as live:
        yield lambda: live.update(Group(*watcher.screen(terminal.width)), refresh=True)


@contextlib.contextmanager
def _as_lines(watcher: Watcher) -> Iterator[Callable[[], None]]:
    last = ""

    def show() -> None:
        nonlocal last
        if (line := watcher.line()) != last:
            reading.write(f"{time.strftime('%H:%M:%S')} {line}\n")
        last = line

    yield show
