"""What `watch` shows of a running job. It is all ASCII, and fits 80 columns."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from rich.cells import set_cell_size
from rich.text import Text

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import verdict
from torch_otel.report.detectors.stragglers import outliers
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import lateness, throughput
from torch_otel.report.facts.stops import endings
from torch_otel.report.present import blocks, prose, summary
from torch_otel.report.present.blocks import text
from torch_otel.report.sources.attempts import Loaded

_STATES = {
    "X": ("at fault", "bold red"),
    "S": ("straggler", "bold red"),
    "+": ("slow lately", "yellow"),
    "?": ("no data", "magenta"),
    "w": ("stalled", "yellow"),
    "i": ("idle", "dim"),
    "-": ("ended", "dim"),
    ".": ("running", "green"),
}
"""The worst comes first. A cell for several ranks shows the worst of them."""
_CELLS_A_ROW, _MOST_ROWS = 64, 4
_RECENT_S, _RECENT_STEPS = 10.0, 10
_QUIET_S, _QUIET_STEPS = 10.0, 3


class View:
    """The job as of one read."""

    def __init__(self, loaded: Loaded) -> None:
        run, analysis = loaded.run, Analysis(loaded.run)
        self.report = summary.headline(analysis, loaded)
        self.has_ended = run.has_ended
        self.states = _states(analysis, self.report["findings"])
        self.step_seconds = _recent_step(analysis)
        self._items = throughput.items_per_step(analysis)

    def _is_quiet(self, quiet_s: float) -> bool:
        usual = max(_QUIET_S, _QUIET_STEPS * (self.step_seconds or 0))
        return not self.has_ended and quiet_s > usual

    def _verdict(self, quiet_s: float) -> str:
        said: str = self.report["verdict"]
        return said if self._is_quiet(quiet_s) else said.replace(verdict.STILL_RUNNING, "").strip()

    def _states_after(self, quiet_s: float) -> list[str]:
        quiet = self._is_quiet(quiet_s)
        return ["?" if quiet and state in ".+" else state for state in self.states]

    def status(self, quiet_s: float) -> str:
        """`quiet_s` is the time since anything was heard of the job."""
        said = [f"step {self.report['steps']}", *["ended"] * self.has_ended]
        if self._is_quiet(quiet_s):
            # In tens of seconds, or a pipe would get a new line at every look.
            return f"{said[0]}, no news for {words.duration(quiet_s // 10 * 10)}"
        if seconds := self.step_seconds:
            said.append(f"{1 / seconds:,.2f} steps/s ({words.seconds(seconds)})")
            units = [unit for unit in ("tokens", "samples") if unit in self._items]
            said += [f"{self._items[unit] / seconds:,.0f} {unit}/s" for unit in units[:1]]
        return ", ".join(said)

    def line(self, quiet_s: float) -> str:
        """All of it on one line, for a log."""
        parts = [self.status(quiet_s)]
        if budget := self.report["budget"]:
            parts.append(", ".join(f"{p} {s:.0%}" for p, s in prose.budget_shares(budget).items()))
        ranks = defaultdict(list)
        for rank, state in enumerate(self._states_after(quiet_s)):
            ranks[state].append(rank)
        parts.append(
            "; ".join(
                f"{_STATES[s][0]}: {words.rank_list(ranks[s])}" for s in _STATES if s in ranks
            )
        )
        return words.printable(" | ".join([*parts, self._verdict(quiet_s)]))

    def screen(self, quiet_s: float, width: int) -> Iterator[Text]:
        report = self.report
        title = f"Run {report['run_id']}, world size {report['world_size']}"
        yield from (
            *_wrapped(title, width, 1),
            *_wrapped(words.sentence(self.status(quiet_s)), width, 1),
            Text(),
        )
        yield from _wrapped(self._verdict(quiet_s), width, words.FEW, "bold")
        for entry in prose.entries(report)[:1]:
            yield from _wrapped(f"Next: {entry['advice']}", width, 2)
        if budget := report["budget"]:
            yield from (
                Text(),
                text(
                    f"Budget over {words.seconds(budget['wall'])}, goodput {budget['goodput']:.0%}"
                ),
            )
            yield from blocks.bars(dict(list(prose.budget_shares(budget).items())[: words.FEW]))
        yield from (Text(), *_map(self._states_after(quiet_s), width))


def _map(states: list[str], width: int) -> Iterator[Text]:
    across = max(min(_CELLS_A_ROW, (width - 8) // 9 * 8), 8)
    each, order = -(-len(states) // (across * _MOST_ROWS)), list(_STATES)
    cells = [min(states[n : n + each], key=order.index) for n in range(0, len(states), each)]
    legend = "  ".join(f"{state} {_STATES[state][0]}" for state in _STATES if state in cells)
    yield from _wrapped(f"Ranks{f', {each} a cell' if each > 1 else ''}:  {legend}", width, 2)
    for first in range(0, len(cells), across):
        row = text(f"{first * each:>6} ", "dim")
        for place, state in enumerate(cells[first : first + across]):
            row.append(" " * (place % 8 == 0) + state, _STATES[state][1])
        yield row


def _states(analysis: Analysis, findings: list[summary.Json]) -> list[str]:
    run = analysis.run
    blamed = {
        r: "S" if f["kind"] == "straggler" else "X"
        for f in findings[::-1]
        if f["active"]
        for r in f["ranks"]
    }
    lately = lateness.standings(analysis, max(analysis.steps - _RECENT_STEPS, 1))

    def state(number: int) -> str:
        if number not in run.ranks:
            return "?"
        if run.ranks[number].has_ended:
            return "-"
        if stall := endings.standing_stall(run.ranks[number]):
            return "i" if stall.reason == names.IDLE else "w"
        return "+" if number in lately and outliers.stands_out(lately[number]) else "."

    return [blamed.get(number) or state(number) for number in range(run.world_size)]


def _recent_step(analysis: Analysis) -> float | None:
    """The mean over the last few seconds, with the gaps between steps."""
    table = analysis.every_step.since(1) or analysis.every_step
    seconds = (table.weights * table.pace)[::-1].cumsum()
    recent = table.where(slice(-1 - seconds.searchsorted(_RECENT_S, "right"), None))
    return recent.seconds / recent.steps if recent.seconds > 0 else None


def _wrapped(sentence: str, width: int, most: int, style: str = "") -> list[Text]:
    lines = textwrap.wrap(
        words.printable(sentence), max(width, 10), max_lines=most, placeholder="..."
    )
    return [Text(set_cell_size(line, width).rstrip(), style) for line in lines]
