"""Finds a job that waits for the first batch of each epoch."""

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
from torch_otel.report.facts.steps.loaders import Loader


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    """The first epoch's start is left out, since no fix spares a job that one."""
    loader = Loader(analysis)
    saving = savings.of(analysis, "first_batch", stragglers, part=loader.start_up)
    if not is_worth_fixing(saving, least_times=1):
        return []
    times, place = saving.times, line_of(analysis, saving, ["data"])
    if loader.workers and not loader.options.get("persistent_workers"):
        fix = "Keeping the workers alive"
        advice = (
            f"Set persistent_workers=True on this loader, which starts its num_workers={loader.workers} "
            "again for each epoch. Make the loader once, outside the loop over epochs."
        )
    else:
        fix = "Starting each epoch ahead of time"
        advice = (
            "Make the loader once, outside the loop over epochs, and look at what its sampler and dataset "
            "do as a pass begins. A sampler that runs on from epoch to epoch keeps the prefetch full."
        )
    return [
        from_saving(
            "worker_start",
            saving,
            f"{words.sentence(who_does(analysis, saving.ranks, 'wait'))} {words.seconds(saving.seconds / times)} "
            f"for the first batch of each epoch{at(place)}. {fix} would win back about {saving.share:.0%}.",
            [f"That happened in {words.count(times, 'epoch')} after the first.", str(loader)],
            advice,
            place,
        )
    ]
