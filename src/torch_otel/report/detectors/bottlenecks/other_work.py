"""Finds time that goes between the phases, such as to logging."""

from __future__ import annotations

import numpy as np

from torch_otel.report import words
from torch_otel.report.arrays import Array
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    from_saving,
    is_worth_fixing,
    line_of,
    mainly_at,
    who_does,
)
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import savings
from torch_otel.report.facts.steps.table import Table


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    if not analysis.run.is_itemized:  # evaluation is in there too
        return []
    saving = savings.of(analysis, "other", stragglers, part=_wasted)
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
        from_saving(
            "other",
            saving,
            f"Work between the phases took {saving.share:.0%}: {who_does(analysis, saving.ranks, 'spend')} "
            f"{words.seconds(saving.seconds / saving.steps)} a step on it{mainly_at(place)}. "
            f"Moving it out of the loop would win back up to {saving.share:.0%}.",
            ["It is not data, forward, backward, the optimizer, a checkpoint or evaluation."],
            advice,
            place,
        )
    ]


def _wasted(table: Table) -> Array:
    """What keeps a GPU busy between the phases is the loss or the clipping of gradients."""
    seconds = table["other"] - table["preparing"]
    idle = (table["device_idle"] - table["data"] - table["interrupted"]).clip(0)
    return np.where(table["on_device"] > 0, np.minimum(seconds, idle), seconds)
