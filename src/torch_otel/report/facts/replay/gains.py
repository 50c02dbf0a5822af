"""What the job would gain from fixing each rank, stage, phase and group, as a share of the step.

Only time on the critical path can be won back, and one pass finds that for all of them at once. So
it bounds every gain, and only the few largest are then replayed for their exact worth.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from statistics import fmean
from typing import Any

from torch_otel.model.outline import Request
from torch_otel.report.facts.replay.graph import Compute, Graph
from torch_otel.report.facts.replay.what_if import Replay, requests

_NEGLIGIBLE_SHARE = 0.002
_EDGES_TO_SPEND = 5_000_000
_MOST_REPLAYS = 24
_KEYS = {"ranks": "rank", "stages": "stage", "phases": "phase", "groups": "group"}


def summarize(replay: Replay) -> dict[str, list[dict[str, Any]]]:
    """Largest first. What isn't listed would gain nothing, and a gain that isn't `exact` is at most that."""
    fixes = _Fixes(replay)
    bounds = sorted(fixes.bounds().items(), key=lambda item: -item[1])
    edges = sum(len(step.graph) for step in replay.steps)
    replays = min(max(_EDGES_TO_SPEND // edges, 2), _MOST_REPLAYS)
    found: dict[str, list[dict[str, Any]]] = {what: [] for what in _KEYS}
    for place, ((what, name), bound) in enumerate(bounds):
        if bound < _NEGLIGIBLE_SHARE:
            break
        gain = fixes.gain(what, name) if place < replays else bound
        if gain >= _NEGLIGIBLE_SHARE:
            found[what].append({_KEYS[what]: name, "gain": gain, "exact": place < replays})
    return {what: sorted(each, key=lambda e: -e["gain"]) for what, each in found.items()}


class _Fixes:
    """A rank is fixed by making it like its peers, and the rest by making them ideal."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._stages = replay, replay.layout.stages
        self._ideals = [replay.ideal_seconds(step.graph) for step in replay.steps]
        # A rank is judged against the quicker half of its kind, as there may be only one other.
        by_work: dict[Hashable, list[int]] = defaultdict(list)
        for rank in sorted(replay.totals, key=lambda rank: -sum(replay.totals[rank].values())):
            by_work[replay.layout.work_of(rank)].append(rank)
        self._scales = replay.like_peers(
            [r for each in by_work.values() for r in each[: len(each) // 2]]
        )

    def bounds(self) -> dict[tuple[str, Any], float]:
        replay, bounds = self._replay, defaultdict[tuple[str, Any], float](float)
        for (_, graph, *_), ideal in zip(replay.steps, self._ideals, strict=True):
            for index, seconds in graph.critical_path.items():
                if seconds > 0:
                    share = seconds / replay.replayed / len(replay.steps)
                    for fix, fixed in self._fixes_of(graph, index, ideal):
                        bounds[fix] += share * (1 - fixed / graph.seconds[index])
        return bounds

    def gain(self, what: str, name: Any) -> float:
        def run(graph: Graph, ideal: list[float]) -> float:
            seconds = graph.seconds.copy()
            if what == "groups":
                chosen = [index for index, request in requests(graph) if request.group == name]
            else:
                chosen = [index for index, part in enumerate(graph.parts) if type(part) is Compute]
            for index in chosen:
                for fix, fixed in self._fixes_of(graph, index, ideal):
                    if fix == (what, name):
                        seconds[index] = fixed
            return graph.run(seconds)

        steps = zip(self._replay.steps, self._ideals, strict=True)
        return 1 - fmean(run(step.graph, ideal) for step, ideal in steps) / self._replay.replayed

    def _fixes_of(
        self, graph: Graph, index: int, ideal: list[float]
    ) -> list[tuple[tuple[str, Any], float]]:
        """Each fix that touches this part, and how long the part would then take."""
        part = graph.parts[index]
        if isinstance(part, Request):
            return [(("groups", part.group), ideal[index])]
        assert part is not None
        fixes: list[tuple[tuple[str, Any], float]] = [
            (("ranks", part.rank), graph.seconds[index] * self._scales.get(part, 1.0)),
            (("phases", part.kind.partition(".")[0]), ideal[index]),
        ]
        if part.rank in self._stages:
            fixes.append((("stages", self._stages[part.rank]), ideal[index]))
        return fixes
