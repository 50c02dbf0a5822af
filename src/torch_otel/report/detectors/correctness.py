"""Finds ways in which a job trains wrongly, from what each rank's checks saw."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_otel.model.public import public
from torch_otel.report import words
from torch_otel.report.collected.run import Rank
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.finding import who
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.places import Place

CAUSES = ("non_finite", "unsynchronized", "same_data")
_WRAPPERS = ("ddp", "fsdp", "deepspeed", "torchrec")
_DATA, _LOSS, _DRAWS, _ACTIVATIONS = range(4)
"""A step's digests."""
_SCALAR_BYTES = 8
_METRICS_SHARE = 1 / 256
"""A call of this share of a mean tensor is taken to carry metrics."""
_COMPRESSED_TO = 1 / 4


@public
@dataclass
class Fault:
    """A way in which a job trains wrongly. Its fields are released JSON keys."""

    cause: str
    """`non_finite`, `unsynchronized` or `same_data`."""
    ranks: list[int]
    """Where a loss first went wrong, or the replicas."""
    step: int
    """The first step in which it was seen."""
    where: Place | None
    """The line that made the loss, or that ran the backward pass."""
    summary: str
    """What is wrong."""
    evidence: list[str]
    """Sentences that say what it rests on."""
    advice: str
    """What to change."""
    id: str = ""
    """A name that stays the same as the run grows."""
    spells: Sequence[Sequence[int]] = ()
    """The first and last step of each range in which it held."""
    active: bool = True
    """Whether it still held at the last step."""


def find(analysis: Analysis) -> list[Fault]:
    found = (*_non_finite(analysis), *_unsynchronized(analysis), *_same_data(analysis))
    return [
        replace(each, id=each.cause, spells=[[each.step, max(analysis.steps - 1, each.step)]])
        for each in found
        if each.step < analysis.run.window.stop
    ]


def notes(analysis: Analysis) -> Iterator[str]:
    """Of losses that were not finite, where that is no fault or it is too soon to say."""
    spells = _entries(analysis, "losses")
    if spells and not any(_non_finite(analysis)):
        rank = max(spells, key=lambda number: spells[number]["step"])
        spell, step = spells[rank], analysis.step_number(rank, spells[rank]["step"])
        then = (
            "Too few steps followed to tell whether it recovers"
            if spell["lasted"]
            else "Training went on"
        )
        yield f"Rank {rank}'s loss was NaN or infinite in step {step}{at(places.named_in(spell))}. {then}."


def _entries(analysis: Analysis, kind: str) -> dict[int, dict[str, Any]]:
    ranks = analysis.run.ranks
    return {n: found[0] for n in sorted(ranks) if (found := ranks[n].entries(kind))}


def _non_finite(analysis: Analysis) -> Iterator[Fault]:
    spells = {n: each for n, each in _entries(analysis, "losses").items() if each["lasted"]}
    if max((each["lasted"] for each in spells.values()), default=0) < thresholds.RECURRING:
        return
    began = {n: analysis.step_number(n, each["step"]) for n, each in spells.items()}
    step = min(began.values())
    first, later = (
        [n for n in began if (began[n] == step) == is_first] for is_first in (True, False)
    )
    place = places.named_in(spells[first[0]])
    evidence = ["It has not been finite since, for several steps in a row."]
    advice = (
        "Look at that step's batch on that rank, and for a division by zero or the log of zero."
    )
    if later:
        then = min(began[n] for n in later)
        evidence.append(f"It spread to {words.rank_list(later)} in step {then}.")
    elif len(first) > 1:
        evidence.append(
            "It began on all of them at once, so the update before may have spoiled the weights."
        )
        advice = "Check the gradients of the step before, clip them, or lower the learning rate."
    summary = f"{who(analysis.run, first)} had a NaN or infinite loss in step {step}{at(place)}"
    summary += ", and training has not recovered."
    yield Fault(
        "non_finite",
        first,
        step,
        place,
        summary,
        evidence,
        f"{advice} Resume from an earlier checkpoint.",
    )


def _unsynchronized(analysis: Analysis) -> Iterator[Fault]:
    found = {
        number: unreduced
        for number, rank in sorted(analysis.run.ranks.items())
        if (
            unreduced := [each for each in rank.entries("replicas") if _holds(analysis, rank, each)]
        )
    }
    if len(found) < 2:
        return
    number, entries = next(iter(found.items()))
    step, place = analysis.step_number(number, entries[0]["step"]), places.named_in(entries[0])
    if entries[0]["is_called"]:
        why, advice = (
            "every pass runs under no_sync()",
            "Run each step's last forward and backward pass outside no_sync().",
        )
    else:
        why, advice = (
            "its DDP wrapper is never called",
            "Call the wrapper, and not its .module or the model that it was given.",
        )
    yield Fault(
        "unsynchronized",
        list(found),
        step,
        place,
        f"{words.sentence(words.rank_list(found))} update {entries[0]['module']} with gradients that "
        f"are never reduced, so the replicas drift apart: {why}.",
        [
            f"{each['module']}, wrapped{at(places.named_in(each, 'wrapped_at')) or ' in DDP'}: "
            f"{words.count(each['tensors'], 'tensor')} of {words.size(each['size'])} in all."
            for each in entries
        ]
        + ["No other collective was large enough to hold those gradients or weights."],
        advice,
    )


def _holds(analysis: Analysis, rank: Rank, entry: dict[str, Any]) -> bool:
    """Unless the job's own calls could have carried them, as by hand or in local SGD."""
    if entry["updates"] < thresholds.LEAST_STEPS or not rank.call_totals:
        return False
    carried = 0.0
    for total in map(json.loads, rank.call_totals):
        if total["origin"] not in _WRAPPERS and total["operation"] not in ("broadcast", "barrier"):
            if "gather" in total["operation"]:  # of gradients, it would come with every step
                carried += total["size"] / max(rank.step_count, 1) / analysis.run.world_size
            elif entry["size"] <= 2 * _SCALAR_BYTES * entry["tensors"]:
                carried += total["size"]
            else:
                metric = max(_SCALAR_BYTES, entry["size"] / entry["tensors"] * _METRICS_SHARE)
                carried += max(total["size"] - total["calls"] * metric, 0)
    return bool(carried < entry["size"] * _COMPRESSED_TO)


def _same_data(analysis: Analysis) -> Iterator[Fault]:
    digests = {
        n: {step: rest for step, *rest in each["digests"]}
        for n, each in _entries(analysis, "inputs").items()
    }
    steps = sorted(set.intersection(*map(set, digests.values()))) if digests else []
    alike = defaultdict(list)
    for number, own in digests.items():
        alike[tuple((own[step][_DATA], *own[step][_ACTIVATIONS:]) for step in steps)].append(number)
    # One batch over and over is a benchmark's, or only a mask. Ranks that generate may share prompts.
    same = [
        ranks
        for seen, ranks in alike.items()
        if len({data for data, *_ in seen}) >= thresholds.LEAST_STEPS and ranks[1:]
    ]
    same = [ranks for ranks in same if _learn_the_same([digests[n] for n in ranks], steps)]
    if not same or (analysis.every_step["rollout"] > 0).any():
        return
    sharing = {n: index for index, ranks in enumerate(_sharing(analysis)) for n in ranks}
    replicas = {
        n
        for g, role in analysis.layout.roles.items()
        if role.name in ("data", "sharded_data")
        for n in analysis.run.members[g]
    }
    sets = [
        ranks for ranks in same if replicas >= {*ranks} and len({sharing[n] for n in ranks}) > 1
    ]
    if ranks := sorted(number for each in sets for number in each):
        yield Fault(
            "same_data",
            ranks,
            analysis.step_number(ranks[0], steps[0]),
            None,
            f"{words.sentence(words.rank_list(sets[0]))} train on the same batches, so all but one add nothing.",
            [
                f"Their inputs were equal in all {len(steps)} steps that were compared, and changed from step to step."
            ]
            + [f"So were those of {words.rank_list(each)}." for each in sets[1 : words.FEW]],
            "Give the loader a DistributedSampler, shard an iterable dataset by rank, "
            "or add the rank to the seed that draws the batches.",
        )


def _learn_the_same(ranks: list[dict[int, list[str]]], steps: list[int]) -> bool:
    """Their losses are equal too, or differ where dropout does. Otherwise they divide the batch later."""

    def differ(step: int, digest: int) -> bool:
        return len({own[step][digest] for own in ranks}) == len(ranks)

    return not any(differ(step, _LOSS) and not differ(step, _DRAWS) for step in steps)


def _sharing(analysis: Analysis) -> list[set[int]]:
    """The sets of ranks that may be meant to have one batch. Any doubt puts ranks together."""
    run, roles = analysis.run, analysis.layout.roles
    doubtful = {
        group
        for (operation, group, origin, _), calls in run.calls.items()
        if calls.last_step >= thresholds.WARM_UP_STEPS
        and origin not in _WRAPPERS
        and (operation in ("all_to_all", "send", "recv") or group not in roles)
    }
    sets = analysis.layout.replicas()
    for members in (run.members[group] for group in doubtful):
        joined = set[int]().union(*(each for each in sets if each & members))
        sets = [joined, *(each for each in sets if not each & members)]
    return sets
