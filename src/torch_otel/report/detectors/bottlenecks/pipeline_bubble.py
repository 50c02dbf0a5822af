"""Finds a pipeline with too few microbatches for its stages."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.detectors.bottlenecks import stage_imbalance
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.replay.pipeline import filling


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    """Twice the microbatches, at half the size, halve the time that it takes to fill and drain."""
    replay, pipeline = analysis.sound_replay, analysis.pipeline
    if replay is None or pipeline is None or pipeline.bubble is None:
        return []
    seconds = filling(pipeline, replay)
    share = seconds / 2 / replay.replayed * analysis.steady_share
    # Smaller microbatches run less efficiently, so this gain is a bound and must be clearly more
    # than others need. That goes for a heavy stage too, whose evidence has this figure.
    heavy = (each.share or 0 for each in stage_imbalance.find(analysis, stragglers))
    least = max(heavy, default=thresholds.BOTTLENECK_SHARE) + thresholds.GAIN_ACCURACY
    if share < least or seconds < thresholds.LATE_S:
        return []
    count = pipeline.microbatches
    twice = f"{2 * count} microbatches in place of {count}" if count else "twice the microbatches"
    evidence = [
        f"Even the busiest stage waits {words.seconds(seconds)} a step for the pipeline to fill and drain."
    ]
    if count and pipeline.theoretical_bubble is not None:
        evidence.append(
            f"With {words.count(count, 'microbatch', 'es')} on {pipeline.ranks} ranks, "
            f"{pipeline.schedule or 'a 1F1B schedule'} has a bubble of {pipeline.theoretical_bubble:.0%} at best."
        )
    return [
        Bottleneck(
            "pipeline_bubble",
            share,
            sorted(analysis.layout.stages),
            f"The pipeline's ranks idle for {pipeline.bubble:.0%} of each step. "
            f"Using {twice} would win back up to {share:.0%} of the run.",
            evidence,
            f"Split each batch into {twice}, if smaller ones still fill the device. "
            "An interleaved or zero-bubble schedule also shrinks the bubble.",
        )
    ]
