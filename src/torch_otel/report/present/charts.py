"""Where everything goes in the page's drawings. templates/parts.html writes them as SVG."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.report import arrays, words
from torch_otel.report.collected.timelines import Bar
from torch_otel.report.facts import Analysis

WIDTH, LEFT, RIGHT = 1000, 84, 16
_LANE, _BAR, _THICK_BAR = 46, 18, 34
_MOST_POINTS = 500


class Label(NamedTuple):
    """Plain text at a point. `style` holds its CSS classes."""

    x: float
    y: float
    text: str
    style: str


class Box(NamedTuple):
    """A rectangle, with the plain text that pointing at it shows."""

    style: str
    x: float
    y: float
    width: float
    height: float
    hint: str
    opacity: float = 1.0


@dataclass
class Chart:
    """A drawing in SVG's units, with y running down. Later fields are drawn over earlier ones."""

    title: str
    height: int
    width: int = WIDTH + 16
    grid: list[tuple[float, float, float, float]] = field(default_factory=list)
    """Lines as x1, y1, x2 and y2."""
    boxes: list[Box] = field(default_factory=list)
    lines: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """The points of each line, by its CSS class."""
    labels: list[Label] = field(default_factory=list)


def budget(shares: dict[str, float]) -> Chart:
    chart = Chart("Where the time went", _THICK_BAR)
    _stack(chart, 0, 0, [(part, f"{s:.0%}", s * chart.width) for part, s in shares.items()])
    return chart


def steps_side_by_side(seconds: dict[str, dict[str, float]]) -> Chart:
    """A bar for each run, from its seconds by part, on one scale."""
    chart = Chart("The mean step of each run", len(seconds) * (_THICK_BAR + 8))
    scale = (chart.width - LEFT) / max(sum(parts.values()) for parts in seconds.values())
    for index, (name, parts) in enumerate(seconds.items()):
        y = index * (_THICK_BAR + 8)
        chart.labels.append(Label(0, y + 22, name, ""))
        _stack(
            chart, LEFT, y, [(p, words.seconds(s), s * scale) for p, s in parts.items() if s > 0]
        )
    return chart


def _stack(chart: Chart, x: float, y: float, parts: list[tuple[str, str, float]]) -> None:
    for part, figure, width in parts:
        label = f"{part} {figure}"
        chart.boxes.append(Box(part, x, y, max(width - 2, 1), _THICK_BAR, label))
        if width > 8.5 * len(label) + 12:
            chart.labels.append(Label(x + 8, y + 22, label, "inside large"))
        x += width


def timeline(
    bars: list[Bar], ranks: dict[int, str], at_fault: set[int], *, together: bool = False
) -> Chart | None:
    """A lane for each of `ranks`, with its name. Each starts at its own step's start, since hosts'
    clocks may differ. `together` keeps one clock for all, as long as their steps overlap on it.
    """
    lanes: dict[int, list[Bar]] = defaultdict(list)
    for bar in bars:
        if bar.rank in ranks:
            lanes[bar.rank].append(bar)
    if not lanes:
        return None
    zero = {rank: min(bar.start for bar in lane) for rank, lane in lanes.items()}
    ends = (max(bar.end for bar in lane) for lane in lanes.values())
    if together and max(zero.values()) < min(ends):
        zero = dict.fromkeys(zero, min(zero.values()))
    length = max(
        max(bar.end - zero[bar.rank] for lane in lanes.values() for bar in lane) / 1e9, 1e-6
    )
    scale, height = (WIDTH - LEFT - RIGHT) / length, len(lanes) * _LANE + 26
    chart = Chart("One step, with a lane per rank", height)
    for tick in _ticks(length):
        x = LEFT + tick * scale
        chart.grid.append((x, 0, x, height - 22))
        chart.labels.append(
            Label(x, height - 6, words.seconds(tick) if tick else "0", "axis middle")
        )
    for index, rank in enumerate(rank for rank in ranks if rank in lanes):
        top = index * _LANE + 4
        chart.labels.append(Label(0, top + 14, ranks[rank], "fault" if rank in at_fault else ""))
        _draw_lane(chart, lanes[rank], top, zero[rank], scale)
    return chart


def _draw_lane(chart: Chart, bars: list[Bar], top: int, zero: int, scale: float) -> None:
    """Phases go in the upper row and collectives in the lower, over the step's own bar."""
    labelled_to = {True: 0.0, False: 0.0}  # by row; buckets overlap, and their labels must not
    for bar in sorted(bars, key=lambda bar: (bar.name != names.lane(bar.rank), bar.start)):
        seconds = (bar.end - bar.start) / 1e9
        x, width = LEFT + (bar.start - zero) / 1e9 * scale, max(seconds * scale, 1.5)
        if bar.name == names.lane(bar.rank):
            chart.boxes.append(Box("lane", x, top - 2, width, 2 * _BAR + 6, ""))
            continue
        upper = bar.name in names.PHASES or bar.name == names.STALL
        y, label = top if upper else top + _BAR + 2, f"{bar.name} {words.seconds(seconds)}"
        style = bar.name if upper else "collective"
        hint = f"{label} {bar.detail}"
        if upper and bar.microbatch is not None:
            label = f"{bar.name[0].upper()}{bar.microbatch}"
            hint += f"microbatch {bar.microbatch}"
        chart.boxes.append(Box(style, x, y, width, _BAR, hint))
        if x >= labelled_to[upper] and width > (room := 6.5 * len(label) + 8):
            chart.labels.append(Label(x + 5, y + 13, label, f"inside backed {style}"))
            labelled_to[upper] = x + room


def step_times(
    analysis: Analysis, at_fault: set[int], spells: Sequence[tuple[str, int, int]]
) -> Chart | None:
    """The step, the own time of the ranks at fault, and that of the others."""
    every, series = analysis.every_step, {}
    for kind, table in (
        ("others", analysis.table.without(at_fault)),
        ("culprit", analysis.table.only(at_fault)),
    ):
        if at_fault:
            series[kind] = table.evened(arrays.median(table["own"]))
    return over_the_run({"step": every.evened(arrays.median(every["duration"])), **series}, spells)


def over_the_run(
    series: dict[str, dict[int, float]], spells: Sequence[tuple[str, int, int]] = ()
) -> Chart | None:
    """A line for each CSS class, from its seconds by step. Each spell has a name, a first step and a last."""
    lines = {kind: _thinned(by_step) for kind, by_step in series.items() if len(by_step) > 1}
    if not lines:
        return None
    first, last = (
        min(each[0][0] for each in lines.values()),
        max(each[-1][0] for each in lines.values()),
    )
    # A first step that compiles for a minute would flatten all the others.
    top = (
        max((value for line in lines.values() for step, value in line if step), default=0) * 1.15
        or 1
    )
    height, floor = 220, 194

    def x(step: float) -> float:
        return LEFT + (step - first) / (last - first) * (WIDTH - LEFT - RIGHT)

    def y(seconds: float) -> float:
        return floor - min(seconds / top, 1) * (floor - 8)

    chart = Chart("Step time over the run", height)
    for tick in _ticks(top, 4):
        chart.grid.append((LEFT, y(tick), WIDTH - RIGHT, y(tick)))
        chart.labels.append(
            Label(LEFT - 8, y(tick) + 4, words.seconds(tick) if tick else "0", "axis end")
        )
    steps = (first + tick for tick in _ticks(last - first) if tick == int(tick))
    chart.labels += [
        Label(x(step), height - 6, f"step {step:.0f}", "axis middle") for step in steps
    ]
    for name, begins, ends in spells:
        left, right = (x(min(max(step, first), last)) for step in (begins, ends))
        hint = f"{name}, from step {begins} to step {ends}"
        chart.boxes.append(
            Box("culprit spell", left, 8, max(right - left, 3), floor - 8, hint, 0.15)
        )
    for kind, line in lines.items():
        chart.lines[kind] = [(x(step), y(value)) for step, value in line]
    return chart


def _thinned(by_step: dict[int, float]) -> list[tuple[int, float]]:
    """Over a long run, the slowest of each stretch."""
    points = sorted(by_step.items())
    stride = -(-len(points) // _MOST_POINTS)
    return [max(points[i : i + stride], key=lambda p: p[1]) for i in range(0, len(points), stride)]


def _ticks(extent: float, about: int = 8) -> Iterator[float]:
    rough = extent / about
    unit = 10.0 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return (index * stride for index in range(int(extent / stride) + 1))
