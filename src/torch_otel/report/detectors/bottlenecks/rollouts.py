"""Finds a job that spends much of its time generating what it then trains on."""

from __future__ import annotations

import numpy as np

from torch_otel.report import arrays, words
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
    saving = savings.of(analysis, "rollout")
    if not is_worth_fixing(saving, least_times=1):
        return []
    table, place = saving.table, line_of(analysis, saving, ["rollout"])
    evidence = [f"It ran {words.count(saving.times, 'time')} in {saving.steps} steps."]
    advice = (
        "Generate with an inference engine, with fewer or shorter completions, or on other devices "
        "while this job trains. Training for more steps on each rollout helps too."
    )
    if len(table.ranks) > 1:
        own = table["rollout"] - table["rollout_wait"]
        tail = float(table.weights @ np.nanmean(arrays.most(own)[:, None] - own, 1))
        evidence.append(
            f"The mean rank waits {words.seconds(tail / saving.times)} for the longest each time, "
            f"which is {tail / table.seconds:.0%} of the run."
        )
    return [
        from_saving(
            "rollout",
            saving,
            f"Generating rollouts took {saving.share:.0%}: {who_does(analysis, saving.ranks, 'generate')} "
            f"for {words.seconds(saving.seconds / saving.times)}{at(place)}. "
            f"Quicker generation would win back up to {saving.share:.0%}.",
            evidence,
            advice,
            place,
        )
    ]
