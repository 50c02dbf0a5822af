"""The group expects ranks that were never launched."""

from __future__ import annotations

from torch_otel.report import words
from torch_otel.report.detectors.bottleneck import at
from torch_otel.report.detectors.failures.patterns.explanation import Explanation
from torch_otel.report.detectors.finding import Finding
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.stops.positions import Scene


def explain(analysis: Analysis, finding: Finding, scene: Scene) -> Explanation | None:
    expected = analysis.run.world_size
    joining = [each for each in scene.values() if "init_process_group" in each.stack]
    launched = {each.trail.get("launched") for each in joining}
    if len(joining) < len(scene) or len(launched) != 1:
        return None
    # Some scripts take WORLD_SIZE for the number of nodes, and then ranks beyond it are running.
    if (count := launched.pop()) is None or not max(scene) < count < expected:
        return None
    missing = range(count, expected)
    return Explanation(
        "world_size",
        missing,
        f"init_process_group{at(joining[0].place)} was told to wait for {expected} ranks and the launcher "
        f"started {count}, so {words.rank_list(missing)} will never join.",
        "Leave rank and world_size out, or take them from the variables RANK and WORLD_SIZE.",
    )
