"""Finds work that varies between ranks, so that a different one is the slowest in each step."""

from __future__ import annotations

from collections import Counter

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays, words
from torch_otel.report.arrays import Array
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import lateness

_ADVICE = {
    "data": "Give every rank's loader equally costly samples, or more workers and a deeper prefetch.",
    "gc": "Collect garbage on all ranks at the same step, or call gc.freeze() after set-up.",
    "other": "Look for work between phases that ranks do at different steps, or for busy hosts.",
}
_UNEVEN_BATCHES = "Give each rank as much work in a step: pack sequences, or batch them by length."


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    steps = _worst_of_each_step(analysis, stragglers)
    if len(steps) < thresholds.FEW_STEPS:
        return []
    losses, slowest_ranks, periods, by_cause = *steps.T[1:4], steps[:, 4:]
    # A few long pauses are a busy host's doing, and don't make the work uneven. Nor does the
    # worst of many ranks' jitter, which grows with the logarithm of their number.
    if np.median(losses) < thresholds.LATE_S * max(np.log(analysis.run.world_size), 1):
        return []
    # Nor may one or two of them decide its size or its cause.
    capped = (np.sort(losses)[-thresholds.RECURRING] / losses.clip(1e-9)).clip(max=1)
    lost, period = float(np.mean(losses * capped)), float(periods.mean())
    share = lost / period
    if analysis.layout.stages:  # a delay may hide in the bubble, or spread down the pipeline
        if (replay := analysis.sound_replay) is None:
            return []
        healthy = replay.like_peers(stragglers)
        share = (replay.with_scales(healthy) - replay.evened(healthy)) / replay.replayed
    share *= analysis.steady_share
    slowest = Counter(slowest_ranks.astype(int).tolist())
    rank, count = slowest.most_common(1)[0]
    if share < thresholds.BOTTLENECK_SHARE or count > thresholds.THROUGHOUT_SHARE * len(steps):
        return []
    cause = names.OWN_TIME[(capped @ by_cause).argmax()]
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


def _worst_of_each_step(analysis: Analysis, stragglers: list[int]) -> Array:
    """For the group that loses most, a row: the step, by how much its slowest rank is above its mean,
    that rank, the step's length, and that loss by `names.OWN_TIME`.
    """
    found = [np.zeros((0, 4 + len(names.OWN_TIME)))]
    for group in lateness.groups(analysis):
        table = group.one_by_one().without(stragglers)
        if len(table := table.where(arrays.known(table["own"]) > 1)):
            slowest = np.nanargmax(table["own"], 1)
            parts = (table[cause] for cause in names.OWN_TIME)
            lost = np.stack([p[range(len(table)), slowest] - np.nanmean(p, 1) for p in parts], 1)
            found.append(
                np.c_[table.first, lost.sum(1), np.take(table.ranks, slowest), table.pace, lost]
            )
    rows = np.concatenate(found)
    rows = rows[np.argsort(-rows[:, 1], kind="stable")]
    return np.asarray(rows[np.unique(rows[:, 0], return_index=True)[1]])
