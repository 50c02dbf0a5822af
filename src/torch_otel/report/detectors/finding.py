"""A finding, as `report --json` prints it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_otel.model import names
from torch_otel.model.public import public
from torch_otel.report import words
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Run
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.layout import hosts
from torch_otel.report.facts.places import Place


@public
@dataclass
class Finding:
    """A fault, and the ranks that have it. Its fields and `details` are released JSON keys."""

    kind: str
    """`straggler`, `hang`, `mismatch` or `failure`."""
    ranks: list[int]
    """Those at fault."""
    hosts: list[str]
    """Those that they run on."""
    cause: str
    """One of those of its kind."""
    summary: str
    """One sentence that can stand alone."""
    advice: str
    """What to do next."""
    evidence: list[str] = field(default_factory=list)
    """Sentences that say what it rests on."""
    step: int | None = None
    """The step that it happened in, if it was in one."""
    stacks: dict[str, str] = field(default_factory=dict)
    """By rank, as Python prints them."""
    details: dict[str, Any] = field(default_factory=dict)
    """Further keys of its kind. The JSON has them beside the others."""
    pattern: str | None = None
    """A known way for a job to go wrong that the evidence fits."""
    where: dict[str, Place] | None = None
    """By rank, the line that it was at."""
    same_stack: dict[str, list[int]] = field(default_factory=dict)
    """For each of `stacks`, the ranks at fault that have it."""
    id: str = ""
    """A name that stays the same as the run grows."""
    spells: Sequence[Sequence[int]] = ()
    """The first and last step of each range in which it held."""
    active: bool = True
    """Whether it still held at the last step."""


def who(run: Run, ranks: Collection[int]) -> str:
    """As in "Rank 3 (on node7)"."""
    named = hosts.of(run, ranks)
    where = f" (on {words.host_list(named)})" if named else ""
    return words.sentence(words.rank_list(ranks)) + where


def step_of(analysis: Analysis, span: Span | None) -> int | None:
    """The step that a span fell in, by the number that all ranks share."""
    if span is None or (own := span.attributes.get(names.STEP_NUMBER)) is None:
        return None
    return analysis.step_number(span.attributes[names.RANK], own)
