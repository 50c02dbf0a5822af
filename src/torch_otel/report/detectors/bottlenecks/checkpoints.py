"""Finds checkpoints that hold up training."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import (
    Bottleneck,
    at,
    from_saving,
    is_worth_fixing,
    while_others_wait,
    who_does,
)
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import savings

_ASYNC = "torch.distributed.checkpoint.async_save"


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    saving = savings.of(analysis, "checkpoint")
    if not is_worth_fixing(saving, least_times=1):
        return []
    saves, loads = (
        places.interruptions(analysis.run, saving.ranks[0], name)
        for name in (names.CHECKPOINT_SAVE, names.CHECKPOINT_LOAD)
    )
    blocking = sorted((e for e in saves + loads if not e.background), key=lambda e: -e.seconds)
    longest = blocking[0] if blocking else None
    place, verb = longest.place if longest else None, "write"
    fix, advice = (
        "Saving asynchronously",
        (
            f"Save with {_ASYNC}, or write a copy of the state from a thread, so that training waits "
            "only for the copy. Saving half as often wins back half."
        ),
    )
    if longest in loads:
        verb, fix = "read", "Loading it once"
        advice = "Load it before the loop, or in a DataLoader's workers if it is training data."
    elif longest and longest.api.startswith(_ASYNC):
        verb, fix = "block", "Saving less often"
        advice = (
            "Each save is still being written when the next is due. Save less often, or to quicker storage."
            if longest.api != _ASYNC
            else "Training waits while the state is copied. Save less often, or stage it in pinned memory."
        )
    evidence = [
        f"{each.api}{at(each.place)} took {words.seconds(each.seconds)} in {words.count(each.calls, 'call')}"
        + (", in the background." if each.background else ".")
        for each in (saves + loads)[: words.SEVERAL]
    ]
    return [
        from_saving(
            "checkpoint",
            saving,
            f"Checkpoints took {saving.share:.0%}: {who_does(analysis, saving.ranks, verb)} for "
            f"{words.seconds(saving.seconds / saving.times)}{at(place)}"
            f"{while_others_wait(analysis, saving.ranks)}. {fix} would win back up to {saving.share:.0%}.",
            [f"They held up {saving.times} of {saving.steps} steps.", *evidence],
            advice,
            place,
        )
    ]
