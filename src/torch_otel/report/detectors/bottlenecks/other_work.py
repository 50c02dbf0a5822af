"""Finds time that goes between the phases, such as to logging."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.collected.run import Row
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    is_worth_fixing,
    line_of,
    mainly_at,
    who_does,
)
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import savings


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    # An older folder puts evaluation here too.
    if not all(rank.summary for rank in analysis.run.ranks.values()):
        return []
    saving = savings.of(analysis, _wasted, stragglers)
    if not is_worth_fixing(saving):
        return []
    place = line_of(analysis, saving, ["other"])
    advice = (
        f"Look at {place.function}{at(place)}. If it logs or measures, do that less often or on a thread. "
        "If it makes the batch, move it into a DataLoader's workers."
        if place
        else "No one line stands out. Look at logging, metrics, the loss and copies to the host."
    )
    return [
        Bottleneck(
            "other",
            saving.share,
            saving.ranks,
            f"Work between the phases took {saving.share:.0%}: {who_does(analysis, saving.ranks, 'spend')} "
            f"{words.seconds(saving.seconds / saving.steps)} a step on it{mainly_at(place)}. "
            f"Moving it out of the loop would win back up to {saving.share:.0%}.",
            ["It is not data, forward, backward, the optimizer, a checkpoint or evaluation."],
            advice,
            place,
        )
    ]


def _wasted(row: Row) -> float:
    """What keeps a GPU busy between the phases is the loss or the clipping of gradients."""
    seconds = row.seconds_in("other") - row.preparing
    if row.device_idle is None:
        return seconds
    return min(seconds, max(row.device_idle - row.seconds_in("data") - row.interrupted, 0.0))
