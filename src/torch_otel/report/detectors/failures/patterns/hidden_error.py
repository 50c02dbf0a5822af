"""A rank raised, and hangs in its clean-up, so the error was never printed."""

from __future__ import annotations

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.failures.patterns.explanation import Explanation
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops import stacks
from torch_otel.report.facts.stops.endings import standing_error, standing_stalls
from torch_otel.report.facts.stops.positions import Scene


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    run = analysis.run
    stalls = {rank: stall.span for rank, stall in standing_stalls(run).items()}
    handling = {
        rank: span.attributes
        for rank, span in stalls.items()
        if names.STALL_ERROR_TYPE in span.attributes
        # A collective that had already failed raises only what follows from another rank's fault.
        and not ((call := standing_error(run.ranks[rank])) and call.end < span.end)
    }
    if not handling or len(handling) == run.world_size > 1:
        return None
    first, found = min(handling.items(), key=lambda each: stalls[each[0]].start)
    stack = stacks.without_our_frames(str(found.get(names.STALL_ERROR_STACK, "")))
    place, message = stacks.place_of(stack), str(found.get(names.STALL_ERROR_MESSAGE, ""))
    error = ": ".join(filter(None, [str(found[names.STALL_ERROR_TYPE]), words.first_line(message)]))
    when = f" in step {step}" if (step := found.get(names.STEP_NUMBER)) is not None else ""
    return Explanation(
        "hidden_error",
        handling,
        f"{words.sentence(words.rank_list(handling))} raised an error{at(place)}{when}, and hangs in "
        f"its clean-up{at(scene[first].place)}, so it was never printed: {error}",
        "Fix that error. And don't wait for peers after one: keep barriers and destroy_process_group "
        "out of `finally`, or log the error first.",
        places={first: place} if place else None,
        contradicts=True,
        stacks={first: stack},
    )
