"""Finds `torch.compile` still at work after the first steps."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors import thresholds
from torch_otel.report.detectors.bottleneck import Bottleneck, at, is_worth_fixing
from torch_otel.report.facts import Analysis, places
from torch_otel.report.facts.steps import savings


def find(analysis: Analysis, stragglers: list[int]) -> list[Bottleneck]:
    saving = savings.of(
        analysis, lambda row: row.seconds_in("compilation"), since=thresholds.WARM_UP_STEPS
    )
    if len(saving.by_step) < thresholds.RECURRING or not is_worth_fixing(saving, least_times=1):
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
        for each in compiled[: thresholds.MOST_EVIDENCE]
        if each.place
    ]
    return [
        Bottleneck(
            "compilation",
            saving.share,
            saving.ranks,
            f"Recompiling took {saving.share:.0%}: torch.compile works on "
            f"{place.function if place else 'the model'}{at(place)} again in {len(saving.by_step)} of "
            f"{saving.steps} steps. Compiling it once would win that back.",
            [*evidence, f"The last compilation was in step {max(saving.by_step)}."],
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
