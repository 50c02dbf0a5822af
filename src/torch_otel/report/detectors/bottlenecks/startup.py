"""Finds one piece of work before the first step that takes much of the run."""

from __future__ import annotations

import json

import numpy as np

from torch_otel.model import limits
from torch_otel.report import words
from torch_otel.report.collected.run import EVERY_STEP, Rank
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at, mainly_at
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.places import Place
from torch_otel.report.facts.steps import budget


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    run = analysis.run
    if analysis.table.steps < thresholds.LEAST_STEPS or run.window != EVERY_STEP:
        return []
    step = float(np.median(analysis.table.pace))
    found = {n: each for n, rank in run.ranks.items() if (each := _before_training(rank, step))}
    if not found or (spent := budget.of(analysis, [])) is None:
        return []
    seconds, batches, place = max(found.values(), key=lambda each: each[0])
    if (share := min(seconds / (spent.wall + spent.setup), 1.0)) < thresholds.BOTTLENECK_SHARE:
        return []
    took = f"{words.seconds(seconds)} before the first step, which is {share:.0%} of the job"
    summary = f"One line{at(place)} took {took}."
    advice = (
        "Do that work once ahead of time and load its result, or spread it over more processes."
    )
    if batches:
        summary = (
            f"Making {batches} batches that were never trained on took {took}{mainly_at(place)}."
        )
        advice = (
            "To resume, skip samples before they are read and prepared, or restore the loader's "
            "state, as torchdata's StatefulDataLoader does."
        )
    evidence = ["Imports, joining the other ranks and compiling are not counted in that."]
    return [
        Bottleneck(
            "startup",
            share,
            sorted(found),
            summary,
            evidence,
            advice,
            place,
            spells=[[0, 0]],
            active=False,
        )
    ]


def _before_training(rank: Rank, step: float) -> tuple[float, int, Place | None] | None:
    """The seconds, the batches that were skipped, and the line."""
    sampled = [each for each in map(json.loads, rank.places) if each["activity"] == "startup"]
    seconds, place = (
        (float(sampled[0]["seconds"]), Place.of(sampled[0])) if sampled else (0.0, None)
    )
    for skipped in rank.entries("skipped"):
        least = max(thresholds.NOTICEABLE_RUN_S, thresholds.FEW_STEPS * step)
        if skipped["batches"] > limits.PREFETCHED_BATCHES and skipped["seconds"] >= least:
            is_there = seconds >= thresholds.PLACE_SHARE * skipped["seconds"]
            return float(skipped["seconds"]), int(skipped["batches"]), place if is_there else None
    return (seconds, 0, place) if seconds >= thresholds.LONG_SET_UP_S else None
