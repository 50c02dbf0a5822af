"""Finds work that varies between ranks, so that a different one is the slowest in each step."""

from __future__ import annotations

from collections import Counter
from statistics import fmean

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import variation

_ADVICE = {
    "data": "Give every rank's loader equally costly samples, or more workers and a deeper prefetch.",
    "gc": "Collect garbage on all ranks at the same step, or call gc.freeze() after set-up.",
    "other": "Look for work between phases that ranks do at different steps, or for busy hosts.",
}
_UNEVEN_BATCHES = "Give each rank as much work in a step: pack sequences, or batch them by length."


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    steps = variation.by_step(analysis, set(stragglers))
    if len(steps) < thresholds.FEW_VARIED_STEPS:
        return []
    # A few long pauses are a busy host's doing, and don't make the work uneven.
    if sum(step.lost >= thresholds.LATE_S for step in steps) < len(steps) / 2:
        return []
    # Nor may one or two of them decide its size or its cause.
    recurring = sorted(step.lost for step in steps)[-thresholds.RECURRING]
    steps = [step.at_most(recurring) for step in steps]
    lost, period = fmean(step.lost for step in steps), fmean(step.period for step in steps)
    share = lost / period
    if analysis.layout.stages:  # a delay may hide in the bubble, or spread down the pipeline
        if (replay := analysis.sound_replay) is None:
            return []
        healthy = replay.like_peers(stragglers)
        share = (replay.with_scales(healthy) - replay.evened(healthy)) / replay.replayed
    share *= analysis.steady_share
    slowest = Counter(step.slowest for step in steps)
    rank, count = slowest.most_common(1)[0]
    if share < thresholds.BOTTLENECK_SHARE or count > thresholds.THROUGHOUT_SHARE * len(steps):
        return []
    by_cause = [fmean(step.by_cause[i] for step in steps) for i in range(len(names.OWN_TIME))]
    cause = names.OWN_TIME[by_cause.index(max(by_cause))]
    return [
        Bottleneck(
            "imbalance",
            share,
            sorted(slowest),
            f"The slowest rank changes from step to step, mainly in {words.activity(cause)}. "
            f"Evening the work out would win back {share:.0%} of the run.",
            [
                f"In a step of {words.seconds(period)}, the slowest rank works {words.seconds(lost)} "
                "longer than the mean of those that do the same work.",
                f"No rank is always the slowest: rank {rank} was so most often, in {count} of {len(steps)} steps.",
            ],
            _ADVICE.get(cause, _UNEVEN_BATCHES),
            places.costliest(
                analysis.run, slowest, places.sampled_as(cause), thresholds.PLACE_SHARE * share
            ),
        )
    ]
