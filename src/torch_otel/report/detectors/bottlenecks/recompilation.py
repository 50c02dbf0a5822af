"""Finds `torch.compile` still at work after the first steps."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at, from_saving, is_worth_fixing
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import savings


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    saving = savings.of(analysis, "compilation", since=thresholds.WARM_UP_STEPS)
    if saving.times < thresholds.RECURRING or not is_worth_fixing(saving, least_times=1):
        return []
    compiled = places.interruptions(analysis.run, saving.ranks[0], names.COMPILE)
    worst = next((each for each in compiled if each.guard), next(iter(compiled), None))
    place = worst.place if worst else None
    evidence = [
        f"{each.place.function}{at(each.place)} was compiled {words.count(each.calls, 'time')} after the first step"
        + (
            f", last because this guard failed: {each.guard}"
            if each.guard
            else ", and no guard failed."
        )
        for each in compiled[: words.SEVERAL]
        if each.place
    ]
    return [
        from_saving(
            "compilation",
            saving,
            f"Recompiling took {saving.share:.0%}: torch.compile works on "
            f"{place.function if place else 'the model'}{at(place)} again in {saving.times} of "
            f"{saving.steps} steps. Compiling it once would win that back.",
            [
                *evidence,
                f"The last compilation was in step {saving.table.last[saving.by_row > 0][-1]}.",
            ],
            _advice(worst.guard if worst else None),
            place,
        )
    ]


def _advice(guard: str | None) -> str:
    if guard is None:
        return "Call torch.compile once, outside the loop. TORCH_LOGS=recompiles shows each compilation."
    if "size mismatch" in guard or "stride mismatch" in guard:
        return (
            "A tensor's shape changes. Pad batches to a few fixed shapes, or mark the dimension with "
            "torch._dynamo.mark_dynamic, or compile with dynamic=True."
        )
    return (
        "Keep the value in that guard the same from call to call, pass it as a tensor, or move the code "
        "that reads it out of the compiled function."
    )
