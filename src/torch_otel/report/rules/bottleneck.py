"""A bottleneck, as `report --json` prints it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Bottleneck:
    """What slows a whole job, with no rank at fault. Its fields are released JSON keys.

    `summary` is one sentence that can stand alone, since the first one's may be the verdict.
    """

    cause: str
    share: float
    """Of the run's wall time, what the fix would win back."""
    ranks: list[int]
    summary: str
    evidence: list[str]
    advice: str
    where: dict[str, Any] | None = None
