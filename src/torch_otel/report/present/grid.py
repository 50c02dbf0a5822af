"""The page's map of the job: a cell for each rank, arranged as the job is laid out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from torch_otel.report import words
from torch_otel.report.facts import Analysis
from torch_otel.report.facts.steps import lateness
from torch_otel.report.present.charts import LEFT, WIDTH, Box, Chart, Label

_MOST_NUMBERED = 64
_MOST_CELLS = 32_768
_FULL_HEAT_SHARE = 0.25


def draw(analysis: Analysis, at_fault: set[int], heavy: Collection[int] = ()) -> Chart | None:
    """A band for each pipeline stage. In it, ranks that share a batch, or else a host, touch."""
    if not 2 <= analysis.run.world_size <= _MOST_CELLS:
        return None
    numbered = analysis.run.world_size <= _MOST_NUMBERED
    width, height, gap = (44, 30, 14) if numbered else (13, 13, 7)
    chart, standings, y = Chart("The job's ranks", 0), lateness.standings(analysis), 0
    for stage, clusters in _bands(analysis):
        x = LEFT
        if stage is not None:
            chart.labels.append(Label(0, y + height / 2 + 4, f"stage {stage}", ""))
        for cluster in clusters:
            for place, rank in enumerate(cluster):
                if x > LEFT and x + width * (1 if place else len(cluster)) > WIDTH:
                    x, y = LEFT, y + height + 2
                if x == LEFT and stage is None and not numbered:
                    chart.labels.append(Label(0, y + 10, f"rank {rank}", "axis"))
                style, opacity, hint = _look(analysis, rank, standings.get(rank))
                if rank in at_fault:
                    style, opacity, hint = "culprit", 1.0, f"{hint}, at fault"
                elif rank in heavy:
                    style, opacity, hint = "warm", 1.0, f"{hint}, in the heaviest stage"
                chart.boxes.append(Box(style, x, y, width - 2, height - 2, hint, opacity))
                if numbered:
                    ink = "middle inside large" if rank in at_fault else "middle"
                    chart.labels.append(Label(x + width / 2 - 1, y + 19, str(rank), ink))
                x += width
            x += gap
        y += height + gap // 2 + 2
    chart.height = y
    return chart


def shares_batches(analysis: Analysis) -> bool:
    sizes = analysis.layout.sizes
    return sizes["tensor"] * sizes.get("context", 1) > 1


def _bands(analysis: Analysis) -> list[tuple[int | None, list[list[int]]]]:
    run, layout = analysis.run, analysis.layout
    cluster_of: dict[int, object] = {number: rank.host for number, rank in run.ranks.items()}
    if shares_batches(analysis):
        cluster_of = {rank: min(replica) for replica in layout.replicas() for rank in replica}
    bands: dict[int | None, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in sorted({*run.ranks, *run.missing_ranks}):
        bands[layout.stages.get(rank)][cluster_of.get(rank)].append(rank)
    order = sorted(bands, key=lambda stage: (stage is None, stage))
    return [(stage, list(bands[stage].values())) for stage in order]


def _look(
    analysis: Analysis, rank: int, standing: lateness.Standing | None
) -> tuple[str, float, str]:
    host = analysis.run.ranks[rank].host if rank in analysis.run.ranks else None
    name = f"rank {rank}" + (f" on {host}" if host else "")
    if standing is None:
        return "others", 0.25, f"{name}: no steps were measured"
    heat = min(max(standing.excess, 0) / (_FULL_HEAT_SHARE * standing.period or 1), 1)
    hint = f"{name}: {words.seconds(standing.own)} of own time a step"
    return ("warm", heat, hint) if heat > 0.3 else ("compute", 0.3, hint)
