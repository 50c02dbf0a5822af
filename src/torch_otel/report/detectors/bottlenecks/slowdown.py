"""Finds a job whose steps became slower on all ranks, and stayed so."""

from __future__ import annotations

from itertools import accumulate
from statistics import median, quantiles

from torch_otel.model import names
from torch_otel.report import words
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
    parts = _parts_by_step(analysis, stragglers)
    window = max(len(parts) // 8, thresholds.SLOWDOWN_STEPS)
    if len(parts) < 2 * window:
        return []
    steps, seconds = list(parts), [sum(each) for each in parts.values()]
    (_, before, usual_most), (later_least, after, _) = (
        quantiles(each) for each in (seconds[:window], seconds[-window:])
    )
    if after - before < thresholds.LATE_S or later_least - usual_most < (after - before) / 2:
        return []
    # Smoothing keeps single slow steps, which have other causes, from counting.
    lost = [median(seconds[max(i - 2, 0) : i + 3]) - before for i in range(len(seconds))]
    share = sum(lost) / analysis.covered
    if share < thresholds.BOTTLENECK_SHARE or _batches_grew(analysis, share):
        return []
    balance = list(accumulate(each - before - (after - before) / 4 for each in seconds))
    onset = steps[min(balance.index(min(balance)) + 1, len(steps) - 1)]
    columns = dict(zip(_PARTS, zip(*parts.values(), strict=True), strict=True))
    ends = {part: (median(c[:window]), median(c[-window:])) for part, c in columns.items()}
    grew = max(ends, key=lambda part: ends[part][1] - ends[part][0])
    ranks = sorted(analysis.run.ranks.keys() - set(stragglers))
    sampled_as = places.sampled_as(grew)
    place = places.costliest(analysis.run, ranks, sampled_as, thresholds.PLACE_SHARE * share)
    return [
        Bottleneck(
            "slowdown",
            share,
            ranks,
            f"Steps got slower from step {onset} on, from {words.seconds(before)} to {words.seconds(after)}, "
            f"mainly in {words.activity(grew)}{at(place)}. The first steps' pace would win back {share:.0%}.",
            [
                f"From step {onset} on, {words.activity(grew)} grew from "
                f"{' to '.join(map(words.seconds, ends[grew]))} a step.",
                f"Those are medians of the first and the last {window} steps.",
            ],
            _ADVICE.get(grew, _IN_COMPUTE),
            place,
        )
    ]


def _parts_by_step(analysis: Analysis, stragglers: list[int]) -> dict[int, list[float]]:
    """The quickest rank's own time, since one slow rank is a straggler's matter, and the transfer."""
    found, apart = {}, set(stragglers)
    for step, rows in analysis.by_step.items():
        own = [row.own for rank, row in rows.items() if rank not in apart]
        if step >= thresholds.WARM_UP_STEPS and own:
            found[step] = [*min(own, key=sum), analysis.waits.transfer.get(step, 0.0)]
    return found


def _batches_grew(analysis: Analysis, share: float) -> bool:
    """Steps that do more work, as under a ramp of the batch size, are no slower for each item."""
    for rank in analysis.run.ranks.values():
        first, steps = rank.first_traced, len(rank.durations) and max(rank.durations) + 1
        for unit, count in rank.totals.items.items() if rank.totals and first else ():
            at_first = first and first.attributes.get(names.STEP_ITEMS + unit)
            if at_first and count and 1 - at_first * steps / count >= share / 2:
                return True
    return False
