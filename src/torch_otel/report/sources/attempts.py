"""Picks one attempt of one run out of all that a source holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch_otel.model import names
from torch_otel.model.step_table import Block
from torch_otel.report.collected import intake
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import EVERY_STEP, Run, Wanted
from torch_otel.report.errors import MALFORMED, InputError
from torch_otel.report.sources import listing

CLOCK_SKEW_NS = 600 * 10**9
"""How far apart two hosts' clocks may be."""
_MOST_RUNS_IN_BETWEEN = 4


@dataclass
class Loaded:
    """The run to report on, with what else its source showed."""

    run: Run
    others: list[str] = field(default_factory=list)
    """The ids that `--run` would take for the source's other runs and attempts, newest first."""
    notes: list[str] = field(default_factory=list)
    status: int | None = None
    """The job's exit status, where we ran it."""
    earlier: list[Run] = field(default_factory=list)
    """The attempts before this one, oldest first."""

    def first_notes(self, most: int) -> list[str]:
        """Those about lost data come first, and the rest are counted."""
        notes = sorted(self.notes, key=lambda note: note.endswith(listing.NOT_OTLP))
        if len(notes) <= most:
            return notes
        return [*notes[:most], f"Skipped or cut short: {len(notes) - most} more."]


class Attempts:
    """Sorts a source's spans by run id and attempt id, and picks the attempt to report on.

    It notes the start of every attempt, and keeps the spans of only those that the user may want.
    """

    def __init__(self, wanted: str | None, keeping: Wanted = Wanted()) -> None:  # noqa: B008
        """`wanted` is a run's or an attempt's id, or the start of one."""
        self.starts: dict[tuple[str, str], int] = {}
        self._wanted, self.keeping = wanted, keeping
        self._is_whole_id = False
        self._runs: dict[tuple[str, str], Run] = {}

    def note(self, span: Span) -> tuple[str, str]:
        run_id = str(span.attributes[names.RUN_ID])
        key = run_id, str(span.attributes.get(names.ATTEMPT_ID, run_id))
        if key not in self.starts or span.start < self.starts[key]:
            self.starts[key] = span.start
            self._is_whole_id |= self._wanted in key
        return key

    def wants(self, key: tuple[str, str]) -> bool:
        if self._wanted is None or self._is_whole_id:
            return self._wanted is None or self._wanted in key
        return any(each.startswith(self._wanted) for each in key)

    def add_all(self, items: Iterable[Span | Block], where: str) -> None:
        with _naming(where):
            for item in items:
                if isinstance(item, Span):
                    if run := self._run(self.note(item)):
                        intake.add(run, item)
                elif run := self._run((item.run, item.attempt or item.run)):
                    run.add_block(intake.whole(item.rank, "rank"), item)

    def settle(self, where: str) -> None:
        with _naming(where):
            for run in self._runs.values():
                run.settle()

    def _run(self, key: tuple[str, str]) -> Run | None:
        if key not in self._runs and self.wants(key):
            self._runs[key] = Run(*key, self.keeping)
        return self._runs.get(key)

    def best(self) -> Run | None:
        wanted = (run for key, run in self._runs.items() if run.spans and self.wants(key))
        return max(wanted, key=lambda r: (r.is_a_job, r.start), default=None)

    def settled(self) -> bool:
        """Whether reading older runs could no longer change the choice."""
        best = self.best()
        if best is None or not best.is_a_job or best.is_joining:
            return False
        # An earlier attempt may have left nothing, so the search for them has an end.
        searched = len(self._runs) > 2 * best.restart_count + _MOST_RUNS_IN_BETWEEN
        return searched or len(self._before(best)) >= best.restart_count

    def _before(self, best: Run) -> list[Run]:
        earlier = (run for run in self._runs.values() if run.is_a_job and best.follows(run))
        return sorted(earlier, key=lambda run: run.start)

    def loaded(self, source: str, notes: list[str]) -> Loaded:
        best = self.best()
        newest_first = sorted(self.starts, key=self.starts.__getitem__, reverse=True)
        if self._wanted is not None and not self._is_whole_id:
            fitting = (each for each in newest_first if self.wants(each))
            ids = list({run if run.startswith(self._wanted) else own: 0 for run, own in fitting})
            if len(ids) > 1:
                listed = ", ".join(ids[:20])
                raise InputError(f"{source}: several ids begin with {self._wanted!r}: {listed}")
        if best is None and newest_first:
            listed = ", ".join(dict.fromkeys(run_id for run_id, _ in newest_first[:20]))
            raise InputError(f"{source}: no run {self._wanted!r}; it has {listed}")
        if best is None:
            raise InputError("; ".join([f"{source}: no spans of torch-otel's", *notes]))
        if best.window != EVERY_STEP and not any(len(r.steps.covered) for r in best.ranks.values()):
            count = max(rank.step_count for rank in best.ranks.values())
            why = best.wider_window or f"run {best.run_id} has none of those steps; it took {count}"
            raise InputError(f"{source}: {why}")
        taken = self._gather_joining(best) if best.is_joining else {best.attempt_id}
        others = [
            attempt if run == best.run_id else run
            for run, attempt in newest_first
            if attempt not in taken
        ]
        return Loaded(best, list(dict.fromkeys(others)), notes, earlier=self._before(best))

    def _gather_joining(self, best: Run) -> set[str]:
        """Until they have joined, hosts have ids of their own. Returns the attempts now in `best`."""
        taken = {best.attempt_id}
        for run in sorted(self._runs.values(), key=lambda run: -run.start):
            alike = run.world_size == best.world_size and best.ranks.keys().isdisjoint(run.ranks)
            if alike and run.is_joining:
                last_seen = max(rank.stall.span.end for rank in run.ranks.values() if rank.stall)
                if last_seen > best.start - CLOCK_SKEW_NS:
                    best.ranks.update(run.ranks)
                    best.spans += run.spans
                    taken.add(run.attempt_id)
        return taken


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{where}: not OTLP trace data as expected: {cause}") from None
