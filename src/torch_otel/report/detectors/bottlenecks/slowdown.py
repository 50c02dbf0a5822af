"""Finds a job whose steps became slower on all ranks, and stayed so."""

from __future__ import annotations

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays, words
from torch_otel.report.arrays import Array
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at
from torch_otel.report.facts import Analysis, places

_PARTS = (*names.OWN_TIME, "communication")
_ADVICE = {
    "data": "Look at the storage and its cache, and at whether later samples are larger.",
    "gc": "More objects stay alive with each step. Look for a list that grows, and call gc.freeze().",
    "other": "Look for work that grows with the run, such as a history that is summed or saved in each step.",
    "communication": "Look at the network, and at other jobs that began to share it.",
}
_IN_COMPUTE = (
    "Look at what changed at that step: the inputs' shapes, layers that were unfrozen, a compiled function "
    "that fell back to eager, or the devices' clocks and temperature."
)


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    """Each segment trains another model, so it is held only against its own start."""
    found = filter(None, (_in_segment(analysis, stragglers, each) for each in analysis.segments))
    return sorted(found, key=lambda each: -(each.share or 0))[:1]


def _in_segment(analysis: Analysis, stragglers: list[int], segment: range) -> Bottleneck | None:
    steps, parts = _parts_over_time(analysis, stragglers, segment)
    window = max(len(steps) // 8, thresholds.FEW_STEPS)
    if len(steps) < 2 * window:
        return None
    seconds, stride = parts.sum(0), (steps[-1] - steps[0]) / (len(steps) - 1)
    before, usual_most = np.quantile(seconds[:window], [0.5, 0.75], method="weibull")
    later_least, after = np.quantile(seconds[-window:], [0.25, 0.5], method="weibull")
    if after - before < thresholds.LATE_S or later_least - usual_most < (after - before) / 2:
        return None
    # Smoothing keeps single slow steps, which have other causes, from counting.
    around = np.lib.stride_tricks.sliding_window_view(np.pad(seconds, 2, constant_values=np.nan), 5)
    share = float((arrays.median(around) - before).sum()) * stride / analysis.table.seconds
    if share < thresholds.BOTTLENECK_SHARE or _batches_grew(analysis, share):
        return None
    balance = np.cumsum(seconds - before - (after - before) / 4)
    onset = steps[min(int(balance.argmin()) + 1, len(steps) - 1)]
    ends = dict(
        zip(
            _PARTS,
            np.c_[np.median(parts[:, :window], 1), np.median(parts[:, -window:], 1)],
            strict=True,
        )
    )
    grew = max(ends, key=lambda part: ends[part][1] - ends[part][0])
    ranks = sorted(analysis.run.ranks.keys() - set(stragglers))
    sampled_as = places.sampled_as(grew)
    place = places.costliest(analysis.run, ranks, sampled_as, thresholds.PLACE_SHARE * share)
    last = min(segment.stop, analysis.run.window.stop) - 1
    return Bottleneck(
        "slowdown",
        share,
        ranks,
        f"Steps got slower from step {onset} on, from {words.seconds(before)} to {words.seconds(after)}, "
        f"mainly in {words.activity(grew)}{at(place)}. The first steps' pace would win back {share:.0%}.",
        [
            f"From step {onset} on, {words.activity(grew)} grew from "
            f"{' to '.join(map(words.seconds, ends[grew]))} a step.",
            f"Those are medians of the first and the last {window * stride:.0f} steps.",
        ],
        _ADVICE.get(grew, _IN_COMPUTE),
        place,
        spells=[[onset, last]],
        active=last >= analysis.table.last[-1].item(),
    )


def _parts_over_time(
    analysis: Analysis, stragglers: list[int], segment: range
) -> tuple[list[int], Array]:
    """The quickest rank's own time, since one slow rank is a straggler's matter, and the transfer."""
    whole = analysis.table
    table = whole.where(whole.last < segment.stop).since(segment.start + thresholds.WARM_UP_STEPS)
    if not len(table := table.without(stragglers)):
        return [], np.zeros(0)
    quickest = range(len(table)), np.nanargmin(table["own"], 1)
    transfer = analysis.waits.transfer[whole.first.searchsorted(table.first)]
    evened = [
        table.evened(each) for each in (*(table[p][quickest] for p in names.OWN_TIME), transfer)
    ]
    return list(evened[0]), np.array([list(each.values()) for each in evened])


def _batches_grew(analysis: Analysis, share: float) -> bool:
    """Steps that do more work, as under a ramp of the batch size, are no slower for each item."""
    for rank in analysis.run.ranks.values():
        first, steps = rank.first_traced, rank.step_count
        for unit, count in rank.totals.items.items() if rank.totals and first else ():
            at_first = first and first.attributes.get(names.STEP_ITEMS + unit)
            if at_first and count and 1 - at_first * steps / count >= share / 2:
                return True
    return False
