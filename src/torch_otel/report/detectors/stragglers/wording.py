"""Puts stragglers into words, with what they cost the job."""

from __future__ import annotations

from collections import Counter

import numpy as np

from torch_otel.model import names
from torch_otel.report import arrays, words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.finding import Finding, who
from torch_otel.report.detectors.stragglers.delay import Delay
from torch_otel.report.facts import Analysis, places, throttling
from torch_otel.report.facts.layout import hosts

_ADVICE = {
    "data": "Look at its data loader: its workers, its storage, and the size of its samples.",
    "forward": "Compare its inputs' sizes with other ranks', then its device's clocks and temperature.",
    "backward": "Compare its inputs' sizes with other ranks', then its device's clocks and its hooks.",
    "optimizer": "Compare its share of the parameters with other ranks', and look for offloading.",
    "graph": "Compare its inputs' sizes with other ranks', then its device's clocks and temperature.",
    "gc": "Collect on all ranks at the same step, or call gc.freeze() after set-up.",
    "other": "Look at what only this rank does between phases: logging, metrics, copies to the host.",
}


def finding(analysis: Analysis, alike: list[Delay], all_slow: set[int]) -> Finding:
    """The first delay's figures stand for them all."""
    run, worst = analysis.run, alike[0]
    excesses = {each.rank: each.excess for each in alike}
    ranks, share = sorted(excesses), _gain(analysis, worst, set(excesses))
    when, whole = _when(worst)
    place = words.activity(worst.cause)
    (own, peers), (waits, peers_wait) = (
        map(words.seconds, worst.typical(column)) for column in (worst.cause, "waiting")
    )
    lines = {each.rank: line for each in alike if (line := _line(analysis, each))}
    usual_line = next((line for line, _ in Counter(lines.values()).most_common(1)), None)
    subject, it, advice = "is a straggler: it loses", "It", _ADVICE[worst.cause]
    if len(alike) > 1:
        subject, it = "are stragglers: each loses", f"Rank {worst.rank}, the costliest,"
        advice = f"Start with rank {worst.rank}. {advice}"
    if whole_hosts := hosts.wholly_within(run, ranks):
        advice = (
            f"Every rank of {words.host_list(whole_hosts)} is slow, so look at what a host's "
            "ranks share: its cores, memory, disks, cooling and other processes."
        )
    return Finding(
        "straggler",
        ranks,
        hosts.of(run, ranks),
        worst.cause,
        f"{who(run, ranks)} {subject} {words.seconds_range(excesses.values())} {when}, "
        f"mainly in {place}{at(usual_line)}"
        + ("." if share is None else f", which costs {share:.0%} of {whole}."),
        advice,
        [
            f"{it} spends {own} in {place}, where a typical peer spends {peers}.",
            f"It was late in {worst.late.steps} of the {worst.compared.steps} steps compared."
            + " Roll-ups count as a whole." * (len(worst.late) < worst.late.steps),
            f"Peers wait {peers_wait} in collectives in such a step, and it waits {waits}.",
            *_untimed_loaders(analysis, worst),
            *_throttling(analysis, worst.rank),
            *_about_price(analysis, worst, share, all_slow, len(ranks)),
        ],
        _typical_step(analysis, worst),
        details={
            "share": share,
            "seconds_per_step": worst.excess,
            "steps": worst.late.steps,
            "first_step": worst.spells[0][0],
            **({"seconds_by_rank": {str(r): excesses[r] for r in ranks}} if len(alike) > 1 else {}),
        },
        where={str(rank): lines[rank] for rank in sorted(lines)} or None,
        id=f"straggler-{worst.cause}-{ranks[0]}",
        spells=arrays.runs(*np.concatenate([each.spells for each in alike]).T).tolist(),
        active=any(each.is_active for each in alike),
    )


def _when(delay: Delay) -> tuple[str, str]:
    """When it is late, and what its cost is a share of."""
    throughout = delay.steps >= thresholds.THROUGHOUT_SHARE * delay.compared.steps
    among = delay.compared.steps if throughout else delay.steps
    when = f"in {delay.late.steps} of {among} steps" if delay.is_recurring else "a step"
    if throughout:
        return when, "step time"
    return f"{when} {words.spells(delay.spells, ongoing=delay.is_active)}", "those steps' time"


def _line(analysis: Analysis, delay: Delay) -> places.Place | None:
    least = thresholds.PLACE_SHARE * delay.cost / delay.compared.seconds
    activities = places.sampled_as(delay.cause)
    return places.most_different(analysis.run, delay.rank, delay.peers, activities, least)


def _gain(analysis: Analysis, delay: Delay, fixed: set[int]) -> float | None:
    """The share of its spells that fixing these ranks would win. The next slowest rank is left."""
    late = delay.late
    replay = analysis.replay_of(late.one_by_one().first.tolist())
    if replay and replay.is_sound:
        share = replay.gain_without(fixed)
    elif analysis.layout.stages:
        return None  # only a replay can tell what hides in a pipeline's bubble
    else:
        others = late.by_ranks("own", [rank for rank in late.ranks if rank not in fixed])
        lead = np.fmin(
            delay.excesses, late.by_ranks("own", [delay.rank])[:, 0] - arrays.most(others)
        )
        share = float(np.median(lead.clip(0) / late.pace))
    return share * delay.late_share


def _about_price(
    analysis: Analysis, delay: Delay, share: float | None, all_slow: set[int], merged: int
) -> list[str]:
    lines, layout = [], analysis.layout
    if (stage := layout.stages.get(delay.rank)) is not None:
        alone = len(layout.ranks_of(stage)) == 1
        peers = (
            "the stages with as many parameters" if alone else f"the other ranks of stage {stage}"
        )
        lines.append(f"Its peers are {peers}.")
    if share is None:
        return [*lines, "No sound replay covers those steps, so what it costs the job is unknown."]
    in_full = delay.excess / np.median(delay.late.pace) * delay.late_share
    if share < thresholds.HIDDEN_SHARE * in_full:
        lines.append("Other delays overlap most of this one, so fixing it alone wins little.")
        if len(all_slow) > merged and (together := _gain(analysis, delay, all_slow)):
            lines.append(f"Fixing {words.rank_list(all_slow)} together would win {together:.0%}.")
    return lines


def _untimed_loaders(analysis: Analysis, delay: Delay) -> list[str]:
    """Of equally slow loaders that run ahead, only the one with no batches in hand makes its rank wait."""
    loads_in_step = (
        analysis.run.ranks[delay.rank].summary.get(names.RUN_LOADER + "num_workers") == 0
    )
    if (
        delay.cause != "data"
        or loads_in_step
        or any(delay.means("loading"))
        or not analysis.run.is_itemized
    ):
        return []
    return [
        "What loads its batches could not be timed. If that runs ahead of training, its peers' may be "
        "just as slow, and only have batches in hand."
    ]


def _throttling(analysis: Analysis, rank: int) -> list[str]:
    return [
        f"Its GPU was throttled ({each.reason.replace('_', ' ')}) in {each.share:.0%} of readings, "
        f"and a typical peer's in {each.usual:.0%}."
        for each in throttling.of(analysis.run, rank)
        if each.share >= thresholds.THROTTLED_SHARE
    ]


def _typical_step(analysis: Analysis, delay: Delay) -> int:
    """The late step that is nearest the median, of those that the page can draw best."""
    drawn = {step: {bar.rank for bar in bars} for step, bars in analysis.timelines.items()}

    def unfitness(late: tuple[int, float]) -> tuple[bool, int, float]:
        ranks = drawn.get(late[0], set())
        return (
            not ranks,
            (delay.rank not in ranks) + ranks.isdisjoint(delay.peers),
            abs(late[1] - delay.excess),
        )

    return int(min(zip(delay.late.first, delay.excesses, strict=True), key=unfitness)[0])
