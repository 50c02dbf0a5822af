"""All the runs in the server: their limits, their expiry, and when each is judged."""

from __future__ import annotations

import contextlib
import functools
import math
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch_otel.export.files import folder_name
from torch_otel.export.filing import Owner
from torch_otel.export.otlp_json import Json
from torch_otel.live import signals
from torch_otel.live.hook import Hook
from torch_otel.live.publishing import Publisher
from torch_otel.live.tracker import Change
from torch_otel.model import names, step_table
from torch_otel.report import words
from torch_otel.report.collected import otlp
from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.present import fleet
from torch_otel.report.result import load_report
from torch_otel.serve import served
from torch_otel.serve.requests import Batch
from torch_otel.serve.served import Served

_LONGEST_ID = 200
_MOST_ATTEMPTS = 8
_OF_ONE_FOLDER = (FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)
_JUDGED_EVERY_S = 2.0
_LOOKED_AT_EVERY_S = 60.0
_JUDGING_SHARE = 0.2
"""Of the time, for one run."""
_LINGERS_S = 45.0
"""A run that is done stays for this long, so that its gauges' last values are exported."""


class Limits(NamedTuple):
    """docs/reference/commands.md says what each one means."""

    max_runs: int = 256
    max_ranks: int = 4096
    rank_megabytes: float = 16
    disk_gigabytes: float = 50
    keep_days: float = 14


class Store:
    """Only one thread may call it."""

    def __init__(self, folder: Path, limits: Limits, hook: Hook | None) -> None:
        self._folder, self._limits, self._hook = folder, limits, hook
        self.publisher = Publisher()
        self._open: dict[str, Served] = {}
        self._cards: dict[str, Json] = {}
        """Of every run on disk, by the name of its folder."""
        self._sizes: dict[str, int] = {}
        self._is_full, self._swept_at = False, 0.0
        self._delivered: list[tuple[str, Change]] = []
        for path in sorted(filter(Path.is_dir, folder.iterdir())):
            self._take_up(path)

    def add(self, batches: list[Batch], *, is_relayed: bool) -> tuple[int, str]:
        """Returns how many spans it rejects, and why the last. Raises `OSError` if they are to be sent again."""
        if self._is_full:  # a job that we turn away isn't silent
            named = {otlp.attributes(s)[names.RUN_ID] for batch in batches for s in batch.spans}
            for name in self._open.keys() & map(_folder_name, named):
                self._open[name].heard_at = time.time()
            raise OSError(0, "running jobs fill --disk-gigabytes")
        rejected, why = 0, ""
        for resource, spans in batches:
            kept: dict[tuple[Served, Owner], list[Json]] = defaultdict(list)
            sizes: dict[Owner, int] = defaultdict(lambda: 1)
            for span in spans:
                try:
                    if found := self._take(resource, span, is_relayed=is_relayed):
                        kept[found[:2]].append(span)
                        sizes[found[1]] = max(sizes[found[1]], found[2])
                except (InputError, OSError, *MALFORMED) as error:
                    rejected, why = rejected + 1, _of_one_run(error)
            for (run, owner), own in kept.items():
                try:
                    run.keep(owner, resource, own, sizes[owner])
                except (OSError, *MALFORMED) as error:
                    rejected, why = rejected + len(own), _of_one_run(error)
        return rejected, why

    def tick(self) -> None:
        """Call it every second or so."""
        while self._delivered:
            name, change = self._delivered.pop()
            with _told_of(name):
                if name in self._open:
                    self._open[name].note_sent(change)
                else:
                    served.note_sent(self._folder / name, change)
        for name, run in list(self._open.items()):
            waited = time.monotonic() - run.judged_at
            rest = max(
                _JUDGED_EVERY_S,
                run.judging_took
                * (1 if run.is_urgent or run.may_be_stopped else 1 / _JUDGING_SHARE),
            )
            if waited > (
                rest if run.has_news or not run.tracker.is_settled else _LOOKED_AT_EVERY_S
            ):
                self._judge(name, run)
            elif run.is_done and waited > _LINGERS_S:
                self._let_go_of(name)
            self._export(name, run.take_due())
        own = names.SERVED_RUNS, len(self._open), {names.HOST: socket.gethostname()}
        self.publisher.forget("")
        self.publisher.show("", "torch-otel-serve", [own])
        if time.monotonic() - self._swept_at > _LOOKED_AT_EVERY_S:
            self._sweep()

    def fleet(self) -> Json:
        return fleet.summarize(self._cards.values())

    def front_page(self) -> str:
        links = {card["run_id"]: f"runs/{name}" for name, card in self._cards.items()}
        return fleet.render_page(self.fleet(), links)

    def page(self, name: str) -> str | None:
        """Only a name that we know becomes a path. Raises `InputError`."""
        if name in self._open:
            return self._open[name].page()
        return load_report(self._folder / name).to_html() if name in self._cards else None

    def for_profiling(self, wanted: str) -> Json:
        """Of the newest run whose id begins so, and one that is running if any is. Raises `InputError`."""
        cards = {
            n: c for n, c in self._cards.items() if wanted == n or c["run_id"].startswith(wanted)
        }
        if not cards:
            raise InputError(
                f"there is no run {wanted!r}" if wanted else "no job has been heard of"
            )

        def fit(name: str) -> tuple[bool, bool, float]:
            card = cards[name]
            return wanted in (name, card["run_id"]), card["state"] == "running", card["last_seen"]

        running = [card["run_id"] for card in cards.values() if card["state"] == "running"]
        if len(running) > 1 and not fit(max(cards, key=fit))[0]:
            raise InputError(f"several jobs are running, so give --run: {', '.join(running[:20])}")
        if (name := max(cards, key=fit)) not in self._open:
            raise InputError(f"run {cards[name]['run_id']} can't be profiled: the job has ended")
        return self._open[name].for_profiling()

    def _take_up(self, path: Path) -> None:
        """Only a folder that we made is ours to judge, or to delete."""
        if not (path / served.STATE).exists():
            return
        state = served.stored_state(path)
        self._sizes[path.name] = _size_of(path)
        if card := state.get("card"):
            self._cards[path.name] = card
        is_told = not state.get("unsent") and all(
            Change(*c).state == "closed" for c in state.get("told", {}).values()
        )
        is_current = all(
            each.stat().st_mtime <= (path / served.STATE).stat().st_mtime
            for each in served.own_files(path)
        )
        if not (card and card["state"] != "running" and is_told and is_current):
            with _told_of(path.name):
                self._open[path.name] = Served(path, self._limits.rank_megabytes * 1e6)

    def _take(
        self, resource: Json, raw: Json, *, is_relayed: bool
    ) -> tuple[Served, Owner, int] | None:
        request = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [raw]}]}]}
        if (span := next(otlp.spans(request), None)) is None:
            found = otlp.attributes(raw)
            run = self._open.get(folder_name(found[names.RUN_ID]))
            if run and is_relayed and names.FINDING_EPISODE in found:
                keys = (
                    names.ATTEMPT_ID,
                    names.FINDING + "id",
                    names.FINDING_EPISODE,
                    names.FINDING + "state",
                )
                run.told_by_run.add(tuple(found[key] for key in keys))
            return None
        found = span.attributes
        owner = Owner(
            found[names.RUN_ID], found.get(names.ATTEMPT_ID, found[names.RUN_ID]), found[names.RANK]
        )
        world_size = found.get(names.WORLD_SIZE, 1)
        if not all(0 < len(each) <= _LONGEST_ID for each in owner[:2]):
            raise InputError(f"a run's id must have 1 to {_LONGEST_ID} characters")
        if max(owner.rank + 1, world_size) > self._limits.max_ranks:
            raise InputError(f"run {owner.run} has more ranks than --max-ranks")
        for text in found.get(names.STEP_BLOCKS, ()):
            if text.endswith("}"):  # or it was cut, which the report tells of
                step_table.decode(text).check()
        run = self._run_for(owner)
        run.take(span)
        run.is_relayed = is_relayed
        return run, owner, world_size

    def _run_for(self, owner: Owner) -> Served:
        run, limits = self._open.get(name := _folder_name(owner.run)), self._limits
        if run and owner in run.ranks:
            return run
        attempts = {each.attempt for each in run.ranks} if run else set()
        is_crowded = self._count_ranks() >= limits.max_ranks
        if attempts - {owner.attempt} and (is_crowded or len(attempts) > _MOST_ATTEMPTS):
            self._let_go_of(name)  # it has been restarted, and goes on from its folder
        if is_crowded or len(self._open) >= limits.max_runs:
            for other in [n for n, each in self._open.items() if each.is_over and n != name]:
                self._let_go_of(other)
        if self._count_ranks() >= limits.max_ranks:
            raise InputError(f"{self._count_ranks()} ranks are under way, which is --max-ranks")
        if name not in self._open:
            if len(self._open) >= limits.max_runs:
                raise InputError(f"{len(self._open)} runs are under way, which is --max-runs")
            self._open[name] = Served(self._folder / name, limits.rank_megabytes * 1e6)
            self._open[name].save()
        return self._open[name]

    def _count_ranks(self) -> int:
        return sum(len(run.ranks) for run in self._open.values())

    def _let_go_of(self, name: str) -> None:
        self._export(name, self._open.pop(name).take_due(at_once=True))
        self.publisher.forget(name)

    def _export(self, name: str, changes: Iterator[Change]) -> None:
        for change in changes:
            self.publisher.tell(change, functools.partial(self._delivered.append, (name, change)))

    def _judge(self, name: str, run: Served) -> None:
        began = time.monotonic()
        with _told_of(name):
            verdict, changes = run.judge()
            self._cards.pop(name, None)
            self._cards |= {name: run.card} if run.card else {}
            self.publisher.show(
                name, verdict.report["job"]["service"], signals.points(verdict, run.tracker)
            )
            if self._hook:
                for change in changes:
                    self._hook.tell(change)
        run.judged_at = time.monotonic()
        run.judging_took = run.judged_at - began

    def _sweep(self) -> None:
        """Runs go at their age, and the oldest go early when the disk's limit is reached."""
        self._swept_at = time.monotonic()
        for name in (*self._open, *(self._cards.keys() - self._sizes.keys())):
            self._sizes[name] = _size_of(self._folder / name)
        ages = {
            name: _age_of(self._folder / name) for name in self._sizes.keys() - self._open.keys()
        }
        room = self._limits.disk_gigabytes * 1e9
        for name in sorted(ages, key=ages.__getitem__, reverse=True):
            if ages[name] > self._limits.keep_days * 86_400 or sum(self._sizes.values()) > room:
                with contextlib.suppress(OSError):
                    for path in served.own_files(self._folder / name):
                        path.unlink()
                    (self._folder / name).rmdir()
                self._cards.pop(name, None)
                del self._sizes[name]
        self._is_full = sum(self._sizes.values()) > room


_folder_name = functools.lru_cache(maxsize=1024)(folder_name)


def _of_one_run(error: Exception) -> str:
    """Why its spans are rejected. Trouble with the whole disk is raised, so that they are sent again."""
    if isinstance(error, OSError) and not isinstance(error, _OF_ONE_FOLDER):
        raise error
    return str(error)[:300]


@contextlib.contextmanager
def _told_of(name: str) -> Iterator[None]:
    """One run's trouble must not be the others'."""
    try:
        yield
    except (InputError, OSError) as error:
        print(f"torch-otel: run {name}: {words.printable(str(error))}", file=sys.stderr)


def _size_of(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in served.own_files(folder))
    return 0


def _age_of(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return time.time() - (folder / served.STATE).stat().st_mtime
    return math.inf
