"""The reports of `torch-otel run`: a verdict while the job hangs, and all of it at the end."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
from concurrent.futures import wait
from pathlib import Path

from torch_otel.capture import bounded
from torch_otel.cli import reading, report
from torch_otel.cli.following import Follower
from torch_otel.report import detectors, words
from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import standing_stall
from torch_otel.report.present import summary, terminal
from torch_otel.report.present.progress import Progress
from torch_otel.report.sources import reader
from torch_otel.report.sources.attempts import Loaded
from torch_otel.report.sources.files import OnProgress

_PEERS_STALL_WITHIN_S = 4.0
_BLOCKED_FOR_S = 1.5
_READS_EVERY_S, _JUDGES_EVERY_S = 30.0, 1.5
_JUDGING_SHARE = 0.02
"""Of one core, which the job may need."""


class Reporter:
    """It speaks only on the node that has rank 0. Nothing here may change the job's exit status.

    It reads the run as it grows, so that the last report takes no longer after a week than after a minute.
    """

    def __init__(self, notes: Path, follower: Follower | None = None) -> None:
        """Each rank adds a line to `notes` when it starts a file, and when it stalls."""
        self._notes, self._read_up_to = notes, 0
        self._recorded = False
        self._folders: dict[Path, None] = {}
        self._verdict_due_at: float | None = None
        self._told: set[str] = set()
        self._thread: threading.Thread | None = None
        self._reader: tuple[list[Path], reader.Reader] | None = None
        self._follower, self._every_s = follower, _JUDGES_EVERY_S if follower else _READS_EVERY_S
        self._read_due_at = time.monotonic() + self._every_s

    def watch(self) -> bool:
        """Call it often. It returns at once, with whether the job is to be stopped."""
        self._read_notes()
        now = time.monotonic()
        has_stalled = self._verdict_due_at is not None and now > self._verdict_due_at
        is_free = self._folders and not (self._thread and self._thread.is_alive())
        if is_free and (has_stalled or now > self._read_due_at):
            self._read_due_at = now + self._every_s
            self._verdict_due_at = None if has_stalled else self._verdict_due_at
            self._thread = threading.Thread(target=self._look, args=(has_stalled,), daemon=True)
            self._thread.start()
        return bool(self._follower and self._follower.should_stop and is_free)

    def finish(self, status: int) -> None:
        self._read_notes()
        if not self._recorded:
            print(
                "torch-otel: nothing was recorded: no collective, step or checkpoint ran",
                file=sys.stderr,
            )
        if not self._folders:
            return
        used = time.process_time()
        reporting = bounded.within(_BLOCKED_FOR_S, lambda: self._report(status))
        # A long run takes long to read, and uses the processor. A hung disk doesn't.
        while not reporting.done() and time.process_time() - used > _BLOCKED_FOR_S / 50:
            used = time.process_time()
            wait([reporting], _BLOCKED_FOR_S)
        if self._follower:
            self._follower.finish()
        if not reporting.done():
            folder = next(iter(self._folders))
            why = f"{folder} doesn't answer. Once it does, run: torch-otel report {folder}"
        elif (error := reporting.exception()) is not None:
            why = str(error)
        else:
            return
        print(f"torch-otel: no report: {words.printable(why)}", file=sys.stderr)

    def _report(self, status: int) -> None:
        if self._thread:
            self._thread.join()
        with Progress() as progress:
            loaded = self._read(progress.update)
        loaded.status = status
        print(flush=True)
        if self._follower:
            self._follower.look(loaded, is_over=True)
        report.show(loaded, html=self._folder_of(loaded.run.run_id) / "report.html")

    def _read(self, on_progress: OnProgress = lambda done, total: None) -> Loaded:
        folders = list(self._folders)
        if self._reader is None or self._reader[0] != folders:  # a restart has a folder of its own
            self._reader = folders, reader.Reader(list(map(str, folders)), None, {}, 0, live=True)
        self._reader[1].read(on_progress)
        return self._reader[1].loaded()

    def _folder_of(self, run_id: str) -> Path:
        from torch_otel.export.files import run_folder

        name = run_folder(run_id).name
        return next((each for each in self._folders if each.name == name), list(self._folders)[-1])

    def _read_notes(self) -> None:
        with contextlib.suppress(OSError), self._notes.open("rb") as file:
            file.seek(self._read_up_to)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_up_to, self._recorded = self._read_up_to + len(line), True
                try:
                    folder, rank, stalled = json.loads(line)
                except ValueError:  # the disk was full as it was written
                    continue
                if rank == 0:
                    self._folders[Path(folder)] = None
                if stalled and self._verdict_due_at is None:
                    self._verdict_due_at = time.monotonic() + _PEERS_STALL_WITHIN_S

    def _look(self, has_stalled: bool) -> None:
        with contextlib.suppress(InputError, OSError, *MALFORMED):  # the last report will say why
            began, loaded = time.thread_time(), self._read()
            if self._follower:
                self._follower.look(loaded)
                is_stalled = any(map(standing_stall, loaded.run.ranks.values()))  # it needs no core
                rest = 0 if is_stalled else (time.thread_time() - began) / _JUDGING_SHARE
                self._every_s = min(max(_JUDGES_EVERY_S, rest), _READS_EVERY_S)
                has_stalled |= self._follower.should_stop
            if not has_stalled:
                return
            analysis = Analysis(loaded.run)
            stuck = any(each.kind in ("hang", "mismatch") for each in detectors.diagnose(analysis))
            if stuck and loaded.run.attempt_id not in self._told:
                self._told.add(loaded.run.attempt_id)
                text = terminal.render_first_finding(summary.summarize(analysis, loaded))
                reading.write(f"\ntorch-otel: the job has stalled, and is still running.\n{text}")
            if self._follower and self._follower.should_stop:
                reading.write(
                    "torch-otel: it has hung for longer than --stop-hung-after, so it is being stopped.\n"
                )
