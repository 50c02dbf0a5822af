"""Finds a pipeline stage that has more work than the others."""

from __future__ import annotations

from statistics import fmean, median

import numpy as np

from torch_otel.report import arrays, words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.replay import pipeline


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    replay, layout = analysis.sound_replay, analysis.layout
    if replay is None:
        return []
    healthy = replay.like_peers(stragglers)
    work = replay.stage_work(healthy)
    if len(work) < 2:
        return []
    heaviest, lightest = max(work, key=work.__getitem__), min(work, key=work.__getitem__)
    others = median(seconds for stage, seconds in work.items() if stage != heaviest)
    extra, mean = work[heaviest] - others, fmean(work.values())

    def gain(wanted: dict[int, float]) -> float:
        changed = replay.with_scales(replay.with_stage_work(wanted, healthy))
        return (replay.with_scales(healthy) - changed) / replay.replayed * analysis.steady_share

    if work[heaviest] - mean < thresholds.LATE_S or not _is_always_heavy(analysis, heaviest):
        return []
    share, if_removed = gain(dict.fromkeys(work, mean)), gain({heaviest: others})
    # Work that comes in one lump holds the others up wherever the layers are.
    is_a_lump = share < thresholds.BOTTLENECK_SHARE / 2 and if_removed >= thresholds.EXPOSED_SHARE
    if share < thresholds.BOTTLENECK_SHARE and not is_a_lump:
        return []
    ranks, to_move = layout.ranks_of(heaviest), work[heaviest] - mean
    evidence = [
        "Forward and backward take "
        + ", ".join(
            f"{words.seconds(s)} on stage {n}" for n, s in list(work.items())[: words.SEVERAL]
        )
        + (", and so on." if len(work) > words.SEVERAL else "."),
    ]
    if is_a_lump:
        summary = (
            f"Pipeline stage {heaviest} ({words.rank_list(ranks)}) takes {words.seconds(extra)} a step more "
            f"than a typical stage. Removing that would win back {if_removed:.0%}, and moving layers would not."
        )
        advice = f"Look for what stage {heaviest} does once a step, or in only some microbatches."
        return [Bottleneck("stage_imbalance", if_removed, ranks, summary, evidence, advice)]
    balancing = f"Balancing the stages would win back {share:.0%} of the run."
    if extra < to_move:  # no one stage stands out above the rest
        heavy = [rank for stage in work if work[stage] > mean for rank in layout.ranks_of(stage)]
        return [
            Bottleneck(
                "stage_imbalance",
                share,
                sorted(heavy),
                f"The pipeline's stages are uneven: stage {lightest} has only "
                f"{work[lightest] / work[heaviest]:.0%} of the heaviest's work. {balancing}",
                evidence,
                f"Move {words.seconds(mean - work[lightest])} a step onto stage {lightest}, "
                f"so that no stage takes more than {words.seconds(mean)}.",
            )
        ]
    evidence.append(
        f"If its extra work went away, rather than to other stages, that would win {if_removed:.0%}."
    )
    if analysis.pipeline:
        halved = pipeline.filling(analysis.pipeline, replay) / 2 / replay.replayed
        evidence.append(
            f"Twice the microbatches would win up to {halved * analysis.steady_share:.0%}."
        )
    if len(ranks) == 1:
        evidence.append(
            "No other rank does the same work, so a slow device there would look the same."
        )
    return [
        Bottleneck(
            "stage_imbalance",
            share,
            ranks,
            f"Pipeline stage {heaviest} ({words.rank_list(ranks)}) takes {words.seconds(extra)} a step more "
            f"than a typical stage. {balancing}",
            evidence,
            f"Move {to_move / work[heaviest]:.0%} of stage {heaviest}'s work ({words.seconds(to_move)} a step) "
            f"to the other stages, starting with stage {lightest}, the lightest.",
        )
    ]


def _is_always_heavy(analysis: Analysis, stage: int) -> bool:
    """Few steps are replayed, so check on all of them that even its quickest rank is above the rest."""
    stages = analysis.layout.stages
    table = analysis.table.since(1).only(stages)
    times = (table["forward"] + table["backward"]).T
    if (arrays.known(times) < thresholds.RECURRING).any():
        return False
    usual, is_in_it = (
        arrays.median(times),
        np.array([stages[rank] == stage for rank in table.ranks]),
    )
    return bool(usual[is_in_it].min() - usual[~is_in_it].mean() >= thresholds.LATE_S)
