"""A finding, as `report --json` prints it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch_otel.report import words
from torch_otel.report.run import Run


@dataclass
class Finding:
    kind: str
    ranks: list[int]
    hosts: list[str]
    cause: str
    summary: str
    advice: str
    evidence: list[str] = field(default_factory=list)
    step: int | None = None
    stacks: dict[str, str] = field(default_factory=dict)
    """By rank."""
    details: dict[str, Any] = field(default_factory=dict)


def hosts(run: Run, ranks: Collection[int]) -> list[str]:
    return sorted({host for r in ranks if r in run.ranks and (host := run.ranks[r].host)})


def who(run: Run, ranks: Collection[int]) -> str:
    """As in "Rank 3 (on node7)"."""
    named = hosts(run, ranks)
    where = f" (on {', '.join(named)})" if 0 < len(named) <= 3 else ""
    return words.sentence(words.rank_list(ranks)) + where
