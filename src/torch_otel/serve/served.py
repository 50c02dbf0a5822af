"""One run in the server: its folder, its verdict and its findings."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from torch_otel.export import filing, roll_ups
from torch_otel.export.filing import Filing, Kind, Line, Owner
from torch_otel.export.otlp_json import Json
from torch_otel.export.roll_ups import RollUps
from torch_otel.export.series import Series
from torch_otel.live.tracker import Change, Tracker, Verdict
from torch_otel.model import names, step_table
from torch_otel.model.identity import digest_of
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Wanted
from torch_otel.report.errors import naming_wrong_types
from torch_otel.report.present import fleet, summary
from torch_otel.report.result import Report
from torch_otel.report.sources.attempts import Loaded
from torch_otel.report.sources.reader import Reader

STATE = "serve.state"
"""In a run's folder: its card, and what has been told of its findings."""
_LEAST_ROWS = 128
_ATTEMPTS_READ = 4
_RUN_SPEAKS_WITHIN_S, _RUN_MAY_SPEAK_WITHIN_S = 75.0, 6.0
"""`run` exports findings too, if it sees every rank. On one host it does, and on several it may."""
_FAILURE_HOLDS_S = 600.0
_HANG_HOLDS_S = 3600.0
"""A hung rank is heard of at least every half hour."""


def stored_state(folder: Path) -> Json:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / STATE).read_text()))
    return {}


def own_files(folder: Path) -> list[Path]:
    """The folder may have been there before, with files of someone else's."""
    return [*folder.glob("rank*.served.*"), *folder.glob(STATE)]


def note_sent(folder: Path, change: Change) -> None:
    """For a run that is no longer in memory."""
    if state := stored_state(folder):
        left = [each for each in state["unsent"] if Change(*each).key != change.key]
        _write_state(folder, {**state, "unsent": left})


def _write_state(folder: Path, state: Json) -> None:
    draft = folder / f".{STATE}.new"
    draft.write_text(json.dumps(state))
    os.replace(draft, folder / STATE)


class Served:
    """It goes on from whatever its folder holds."""

    def __init__(self, folder: Path, rank_limit: float) -> None:
        """`rank_limit` is in bytes. Raises `OSError` or `InputError`."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._rank_limit = folder, rank_limit
        self._earlier_files: dict[str, list[Path]] = defaultdict(list)
        written_at = {path: path.stat().st_mtime for path in folder.glob("rank*.served.*")}
        by_attempt = defaultdict(list)
        for path in sorted(written_at, key=written_at.__getitem__, reverse=True):
            self._earlier_files[".".join(path.name.split(".")[:3])].append(path)
            by_attempt[path.name.split(".")[2]].append(str(path))
        latest = sorted(chain.from_iterable(islice(by_attempt.values(), _ATTEMPTS_READ)))
        self._reader = Reader(
            latest or [str(folder)], None, {}, 0, keeping=Wanted(least_rows=_LEAST_ROWS)
        )
        if latest:
            self._reader.read()
        state = stored_state(folder)
        self.tracker = Tracker(
            {name: Change(*each) for name, each in state.get("told", {}).items()}
        )
        self.unsent = [Change(*each) for each in state.get("unsent", ())]
        self._held = [(0.0, change) for change in self.unsent]
        self.card: Json | None = state.get("card")
        self.heard_at = max(written_at.values(), default=time.time())
        if self.card and self.card["state"] == "running":  # the silence since then was ours
            self.heard_at = time.time()
        self.has_news, self.is_urgent = True, False
        self.judged_at = self.judging_took = 0.0
        self.ranks: dict[Owner, tuple[Filing, dict[Kind, Series]]] = {}
        self.told_by_run: set[tuple[str, str, int, str]] = set()
        self.is_relayed = False
        """Whether its spans come through a Collector, which passes what `run` says to the backend too."""
        self._page: tuple[float, str] | None = None

    def take(self, span: Span) -> None:
        """Raises `InputError` for one that a report would refuse."""
        self._reader.runs.add_all([span], "a span")
        self.heard_at, self.has_news = time.time(), True
        self.is_urgent |= span.name in (names.STALL, names.RANK_EXIT)

    def keep(self, owner: Owner, resource: Json, spans: list[Json], world_size: int) -> None:
        """When this returns, a kill can't lose them. Raises `OSError`."""
        if owner not in self.ranks:
            self.ranks[owner] = self._open(owner, world_size)
        sorter, series = self.ranks[owner]
        scope = {"scope": {"name": names.SCOPE}, "spans": spans}
        by_kind: dict[Kind, deque[Line]] = defaultdict(deque)
        for line in sorter.lines(
            {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}
        ):
            by_kind[line.kind].append(line)
        for kind, lines in by_kind.items():
            while lines:
                series[kind].take_from(lines)

    @property
    def may_be_stopped(self) -> bool:
        """Then it sends little, and there is time to judge it often."""
        return self.card is not None and self.card["state"] != "running"

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to tell, so that it needn't stay in memory."""
        return self.is_over and self.tracker.is_settled and not (self.tracker.open or self._held)

    @property
    def is_over(self) -> bool:
        """Whether it may give way to another run: it has stopped, and if it hangs, it has gone quiet."""
        is_quiet = time.time() - self.heard_at > fleet.SILENT_AFTER_S
        has_stopped = self.card is None or self.may_be_stopped
        return has_stopped and not self.has_news and (is_quiet or not self.tracker.open)

    def judge(self) -> tuple[Verdict, list[Change]]:
        """The changes are saved as told before anyone hears of them. Raises `InputError` or `OSError`."""
        self.has_news = self.is_urgent = False
        loaded, quiet_s = self._loaded(), time.time() - self.heard_at
        with naming_wrong_types(loaded.run.run_id):
            verdict = Verdict.of(loaded, quiet_s)
        self.card = verdict.card if loaded.run.is_a_job else None
        holds_s = _HANG_HOLDS_S if verdict.card["state"] == "hung" else _FAILURE_HOLDS_S
        is_over = quiet_s > holds_s or not loaded.run.is_a_job
        changes = self.tracker.update(verdict, time.monotonic(), is_over=is_over)
        is_sure = self.told_by_run or len({rank.host for rank in loaded.run.ranks.values()}) == 1
        wait_s = _RUN_SPEAKS_WITHIN_S if is_sure else _RUN_MAY_SPEAK_WITHIN_S
        due_at = time.monotonic() + wait_s * (loaded.run.is_under_run and self.is_relayed)
        self.unsent += changes
        self._held += [(due_at, change) for change in changes]
        self.save()
        return verdict, changes

    def take_due(self, *, at_once: bool = False) -> Iterator[Change]:
        """The changes to export now. Those that `run` has exported count as sent."""
        now = math.inf if at_once else time.monotonic()
        while self._held and (self._held[0][1].key in self.told_by_run or self._held[0][0] <= now):
            if (change := self._held.pop(0)[1]).key in self.told_by_run:
                self.note_sent(change)
            else:
                yield change

    def note_sent(self, change: Change) -> None:
        self.unsent = [each for each in self.unsent if each.key != change.key]
        with contextlib.suppress(OSError):
            self.save()

    def save(self) -> None:
        _write_state(
            self.folder, {"card": self.card, "told": self.tracker.told, "unsent": self.unsent}
        )

    def page(self) -> str:
        """Raises `InputError`."""
        if self._page is None or self._page[0] < self.judged_at:
            self._page = time.monotonic(), Report.of(self._loaded()).to_html()
        return self._page[1]

    def for_profiling(self) -> Json:
        """Raises `InputError`."""
        with naming_wrong_types(self.folder.name):
            return summary.for_profiling(self._loaded())

    def _loaded(self) -> Loaded:
        self._reader.runs.settle(self.folder.name)
        return self._reader.loaded()

    def _open(self, owner: Owner, world_size: int) -> tuple[Filing, dict[Kind, Series]]:
        stem = self.folder / f"rank{owner.rank}.served.{digest_of(owner.attempt)[:6].hex()}"
        series = {kind: Series(stem, kind, self._rank_limit) for kind in filing.KINDS}
        earlier = self._earlier_files.pop(stem.name, [])
        found = {kind: each.resume(earlier) for kind, each in series.items() if earlier}
        rolled = RollUps(
            min(max(roll_ups.MOST_ROWS * 64 // world_size, _LEAST_ROWS * 2), roll_ups.MOST_ROWS)
        )
        for path in (*found.get(filing.ROLL_UPS, ()), *found.get(filing.STEPS, ())[-2:]):
            for line in path.read_bytes().splitlines():
                rolled.add(step_table.decode(line))
        return Filing(owner, self._rank_limit, rolled), series
