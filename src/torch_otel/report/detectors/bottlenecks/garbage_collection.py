"""Finds garbage collection that holds up training."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    from_saving,
    is_worth_fixing,
    line_of,
    who_does,
)
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import savings


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    saving = savings.of(analysis, "gc", stragglers)
    if not is_worth_fixing(saving):
        return []
    place = line_of(analysis, saving, ["gc"])
    advice = (
        "Call gc.freeze() after set-up, so that collections pass over what lives for the whole run. "
        "Or call gc.disable(), and gc.collect() on all ranks at the same step, every few hundred steps."
    )
    if place and "collect(" in (place.code or ""):
        advice = f"Call gc.collect(){at(place)} less often, and gc.freeze() once after set-up."
    return [
        from_saving(
            "gc",
            saving,
            f"Garbage collection took {saving.share:.0%}: {who_does(analysis, saving.ranks, 'collect')} "
            f"for up to {words.seconds(saving.peaks.max())} in a step{at(place)}. "
            f"Collecting less would win back up to {saving.share:.0%}.",
            [f"It held up {saving.times} of {saving.steps} steps."],
            advice,
            place,
        )
    ]
