"""Finds a job whose ranks wait for their data."""

from __future__ import annotations

import math

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    from_saving,
    is_worth_fixing,
    line_of,
    who_does,
)
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import savings
from torch_otel.report.facts.steps.loaders import Loader


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    loader = Loader(analysis)
    saving = savings.of(
        analysis, "data", stragglers, part=lambda table: table["data"] - loader.start_up(table)
    )
    if not is_worth_fixing(saving):
        return []
    wait, place = saving.seconds / saving.steps, line_of(analysis, saving, ["data"])
    step = analysis.table.seconds / analysis.table.steps
    return [
        from_saving(
            "input",
            saving,
            f"Waiting for data took {saving.share:.0%}: {who_does(analysis, saving.ranks, 'wait')} "
            f"{words.seconds(wait)} a step{at(place)}. Loading ahead of the model would win that back.",
            [
                f"A step takes {words.seconds(step)} with that wait.",
                str(loader),
                *_loading(analysis, saving.ranks),
            ],
            _advice(loader, step / max(step - wait, thresholds.LATE_S)),
            place,
        )
    ]


def _loading(analysis: Analysis, ranks: list[int]) -> list[str]:
    """Where the making of batches goes, in the ranks and their workers."""
    parts = {part: places.mean_shares(analysis.run, ranks, [part]) for part in names.LOADING}
    totals = {part: sum(found.values()) for part, found in parts.items()}
    return [
        f"{totals[part] / sum(totals.values()):.0%} of the loader's time goes to {part.replace('_', ' ')}, "
        f"mainly in {place.function}{at(place)}."
        for part in sorted(totals, key=totals.__getitem__, reverse=True)
        if totals[part] > thresholds.BOTTLENECK_SHARE / 2 * sum(totals.values())
        for place in [max(parts[part], key=parts[part].__getitem__)]
    ]


def _advice(loader: Loader, too_slow_by: float) -> str:
    cheaper = "or make each sample cheaper to load: decode and tokenize ahead of time."
    if loader.workers is None:
        return f"Make batches in more threads or processes, {cheaper}"
    if loader.workers == 0:
        needed = max(math.ceil(too_slow_by - 1), 2)
        return (
            "With num_workers=0 this loader makes each batch while training waits. "
            f"Give it num_workers={needed} or more, {cheaper}"
        )
    return (
        f"This loader's num_workers={loader.workers} can't keep up. Give it "
        f"{math.ceil(loader.workers * too_slow_by)} if the host has the cores, {cheaper}"
    )
