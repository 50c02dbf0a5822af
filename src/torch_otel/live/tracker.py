"""Turns one verdict after another into findings that open and close, and don't flap."""

from __future__ import annotations

from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.endings import standing_stalls
from torch_otel.report.present import fleet, summary
from torch_otel.report.present.summary import Json
from torch_otel.report.sources.attempts import Loaded

SETTLES_S = 12.0
"""A slow rank or a bottleneck must hold for this long to open, and be gone for as long to close."""
PEERS_STALL_WITHIN_S = 3.0
_EXPLAINED_STALL_S = 1800.0
"""Compiling and saving a checkpoint may take this long."""
_MOST_LINKS = 4


class Change(NamedTuple):
    """A finding has opened or closed. It is plain JSON, so that it can wait in a file."""

    run_id: str
    attempt_id: str
    job: Json
    finding: Json
    """As in `report --json`, with a `kind`, `hosts` and `share`."""
    state: str
    episode: int
    """How often it has opened."""
    links: list[list[str]]
    """The trace and span ids of steps that show it."""

    @property
    def key(self) -> tuple[str, str, int, str]:
        return self.attempt_id, self.finding["id"], self.episode, self.state


class Verdict(NamedTuple):
    """A run as of one look."""

    report: Json
    card: Json
    entries: list[Json]
    analysis: Analysis

    @classmethod
    def of(cls, loaded: Loaded, quiet_s: float) -> Verdict:
        analysis = Analysis(loaded.run)
        report = summary.headline(analysis, loaded)
        card = fleet.card(report, loaded.run, quiet_s)
        return cls(report, card, fleet.entries(report, loaded.run), analysis)

    @property
    def stalled_s(self) -> float:
        return max(
            (s.span.seconds for s in standing_stalls(self.analysis.run).values()), default=0.0
        )

    @property
    def is_excused(self) -> bool:
        """Whether a stall has a reason, and has not yet gone on for too long."""
        reasons = {stall.reason for stall in standing_stalls(self.analysis.run).values()}
        return bool(reasons - {None, names.IDLE}) and self.stalled_s < _EXPLAINED_STALL_S


class Tracker:
    """For one run, through all its attempts."""

    def __init__(self, told: dict[str, Change] | None = None) -> None:
        self.told = told or {}
        """The last change of each finding of the latest attempt, by its id."""
        self._differs_since: dict[tuple[object, ...], float] = {}

    @property
    def is_settled(self) -> bool:
        """If not, a later look may change something though the job says nothing new."""
        return not self._differs_since

    @property
    def open(self) -> list[Change]:
        return [change for change in self.told.values() if change.state == "open"]

    def update(self, verdict: Verdict, now: float, *, is_over: bool = False) -> list[Change]:
        """Once the job `is_over` nothing holds any more, and what was never told opens and closes."""
        attempt, state = verdict.report["attempt_id"], verdict.card["state"]
        changes = [c._replace(state="closed") for c in self.open if c.attempt_id != attempt]
        self.told = {name: c for name, c in self.told.items() if c.attempt_id == attempt}
        is_over = is_over or state in ("ended", "stopped", "silent")
        found = {each["id"]: each for each in verdict.entries}
        waiting, self._differs_since = self._differs_since, {}
        for name in dict.fromkeys([*found, *self.told]):
            entry, last = found.get(name), self.told.get(name)
            is_open = last is not None and last.state == "open"
            holds = bool(entry and self._holds(entry, verdict, is_over=is_over))
            if last and not is_open and state == "failed":  # its spans have only come again
                continue
            is_untold = last is None and is_over
            if holds == is_open and not is_untold:
                if entry and last and is_open:
                    self.told[name] = last._replace(finding=entry)
                continue
            finding = entry or self.told[name].finding
            key, patience = tuple[object, ...]([name]), SETTLES_S
            if (
                finding["kind"] not in fleet.WHILE_IT_RUNS
            ):  # whom it blames changes as ranks' stalls come in
                key, patience = (name, *finding["ranks"]), PEERS_STALL_WITHIN_S
            since = waiting.get(key, now)
            if now - since < patience and not is_over:
                self._differs_since[key] = since
                continue
            episode = (last.episode if last else 0) + (not is_open)
            for new in ["closed"] if is_open else ["open", "closed"][: 1 + is_over]:
                self.told[name] = _change(verdict, finding, new, episode)
                changes.append(self.told[name])
        return changes

    @staticmethod
    def _holds(entry: Json, verdict: Verdict, *, is_over: bool) -> bool:
        if entry["kind"] in fleet.WHILE_IT_RUNS:
            return not is_over and entry["active"] and verdict.card["state"] == "running"
        return not (is_over or (entry["kind"] == "hang" and verdict.is_excused))


def _change(verdict: Verdict, finding: Json, state: str, episode: int) -> Change:
    shown = [
        (step != finding.get("step"), -step, list(bar.ids))
        for step, bars in verdict.analysis.timelines.items()
        if any(first <= step <= last for first, last in finding["spells"])
        for bar in bars
        if bar.ids and bar.rank in finding["ranks"][:1]
    ]
    report, links = verdict.report, [ids for *_, ids in sorted(shown)[:_MOST_LINKS]]
    return Change(
        report["run_id"], report["attempt_id"], report["job"], finding, state, episode, links
    )
