"""Finds evaluation that holds up training."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    from_saving,
    is_worth_fixing,
    line_of,
    while_others_wait,
    who_does,
)
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import savings


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    saving = savings.of(analysis, "evaluation")
    if not is_worth_fixing(saving, least_times=1):
        return []
    times, place = saving.times, line_of(analysis, saving, ["evaluation"])
    advice = "Evaluate less often, on fewer samples, or in another job that reads the checkpoints."
    if waiting_too := while_others_wait(analysis, saving.ranks):
        advice = f"Share the evaluation set among all {analysis.run.world_size} ranks. {advice}"
    return [
        from_saving(
            "evaluation",
            saving,
            f"Evaluation took {saving.share:.0%}: {who_does(analysis, saving.ranks, 'evaluate')} for "
            f"{words.seconds(saving.seconds / times)}{at(place)}{waiting_too}. "
            f"Evaluating less would win back up to {saving.share:.0%}.",
            [f"It ran {words.count(times, 'time')} in {saving.steps} steps."],
            advice,
            place,
        )
    ]
