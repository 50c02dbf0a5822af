"""A launch's earlier attempts: why each ended, and what it cost."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report import detectors, words
from torch_otel.report.collected.run import Run
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import budget
from torch_otel.report.sources.attempts import Loaded


class Restart(NamedTuple):
    """An attempt that another followed."""

    attempt_id: str
    steps: int
    findings: list[Finding]
    seconds: float
    """From its start to the next one's, less the time in its steps."""
    repeated_steps: int | None
    """Those that the next attempt took again. None unless the job gives its own step numbers."""
    was_signalled: bool

    def sentence(self, number: int) -> str:
        why = "A signal from outside stopped it." if self.was_signalled else "No fault shows in it."
        again = (
            ""
            if self.repeated_steps is None
            else f" and {words.count(self.repeated_steps, 'repeated step')}"
        )
        return (
            f"Attempt {number} ended after {words.count(self.steps, 'step')}, at a cost of "
            f"{words.seconds(self.seconds)}{again}. {self.findings[0].summary if self.findings else why}"
        )


def of(loaded: Loaded) -> list[Restart]:
    found = []
    for run, following in pairwise([*loaded.earlier, loaded.run]):
        analysis = Analysis(run)
        between = budget.process_start(following) - budget.process_start(run)
        ended_at, resumed_at = _first_global_step(run), _first_global_step(following)
        repeated = (
            None
            if ended_at is None or resumed_at is None
            else max(ended_at + analysis.steps - resumed_at, 0)
        )
        seconds = max(between - budget.seconds_in_steps(run), 0.0)
        findings = [replace(each, active=False) for each in detectors.why_it_stopped(analysis)]
        found.append(
            Restart(run.attempt_id, analysis.steps, findings, seconds, repeated, run.was_signalled)
        )
    return found


def _first_global_step(run: Run) -> int | None:
    for rank in run.ranks.values():
        if rank.last_traced and names.STEP_GLOBAL in (found := rank.last_traced.attributes):
            return int(found[names.STEP_GLOBAL] - found[names.STEP_NUMBER])
    return None
