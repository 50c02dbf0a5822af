"""The page's drawings, as SVG. Every text passes through `escape`."""

from __future__ import annotations

import html
import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from torch_otel.model import names
from torch_otel.report import words
from torch_otel.report.run import Run
from torch_otel.report.timelines import Bar

_WIDTH, _LEFT, _RIGHT = 1000, 72, 16
_LANE, _BAR = 46, 18
_MOST_POINTS = 500


def escape(text: object) -> str:
    return html.escape("\n".join(map(words.printable, str(text).split("\n"))))


def timeline(bars: list[Bar], ranks: list[int], at_fault: set[int]) -> str:
    """Each lane starts at its own step's start, since hosts' clocks may differ."""
    lanes: dict[int, list[Bar]] = defaultdict(list)
    for bar in bars:
        if bar.rank in ranks:
            lanes[bar.rank].append(bar)
    if not lanes:
        return ""
    zero = {rank: min(bar.start for bar in lane) for rank, lane in lanes.items()}
    length = max(
        max(bar.end - zero[bar.rank] for lane in lanes.values() for bar in lane) / 1e9, 1e-6
    )
    scale, height = (_WIDTH - _LEFT - _RIGHT) / length, len(lanes) * _LANE + 26
    parts = [
        f'<line class="grid" x1="{_LEFT + t * scale:.1f}" x2="{_LEFT + t * scale:.1f}" y1="0" y2="{height - 22}"/>'
        + _text(_LEFT + t * scale, height - 6, words.seconds(t) if t else "0", "axis middle")
        for t in _ticks(length)
    ]
    for index, rank in enumerate(sorted(lanes)):
        top = index * _LANE + 4
        parts.append(_text(0, top + 14, names.lane(rank), "fault" if rank in at_fault else ""))
        labels: list[str] = []
        labelled_to = {True: 0.0, False: 0.0}  # by row; buckets overlap, and their labels must not
        for bar in sorted(lanes[rank], key=lambda bar: (bar.name != names.lane(rank), bar.start)):
            seconds = (bar.end - bar.start) / 1e9
            x, width = _LEFT + (bar.start - zero[rank]) / 1e9 * scale, max(seconds * scale, 1.5)
            if bar.name == names.lane(rank):
                parts.append(_rectangle("lane", x, top - 2, width, 2 * _BAR + 6, ""))
                continue
            upper = bar.name in names.PHASES or bar.name == names.STALL
            y, label = top if upper else top + _BAR + 2, f"{bar.name} {words.seconds(seconds)}"
            style = bar.name if upper else "collective"
            parts.append(_rectangle(style, x, y, width, _BAR, f"{label} {bar.detail}"))
            if x >= labelled_to[upper] and width > (room := 6.5 * len(label) + 8):
                labels.append(_text(x + 5, y + 13, label, "inside"))
                labelled_to[upper] = x + room
        parts += labels
    return _svg(height, "One step, with a lane per rank", parts)


def step_times(run: Run, at_fault: set[int]) -> str:
    """The step, the own time of the ranks at fault, and that of the others."""
    series: dict[str, dict[int, list[float]]] = {
        kind: defaultdict(list) for kind in ("others", "step", "culprit")
    }
    for number, rank in run.ranks.items():
        for step, seconds in {
            **rank.traced,
            **{s: row.duration for s, row in rank.rows.items()},
        }.items():
            series["step"][step].append(seconds)
        for step, row in rank.rows.items() if at_fault else ():
            series["culprit" if number in at_fault else "others"][step].append(sum(row.own))
    lines = {kind: _thinned(by_step) for kind, by_step in series.items() if by_step}
    if len(lines.get("step", ())) < 2:
        return ""
    first, last = lines["step"][0][0], lines["step"][-1][0]
    # A first step that compiles for a minute would flatten all the others.
    top = (
        max((value for line in lines.values() for step, value in line if step), default=0) * 1.15
        or 1
    )
    height, floor = 220, 194

    def x(step: float) -> float:
        return _LEFT + (step - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT)

    def y(seconds: float) -> float:
        return floor - min(seconds / top, 1) * (floor - 8)

    parts = [
        f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(t):.1f}" y2="{y(t):.1f}"/>'
        + _text(_LEFT - 8, y(t) + 4, words.seconds(t) if t else "0", "axis end")
        for t in _ticks(top, 4)
    ]
    steps = (first + t for t in _ticks(last - first) if t == int(t))
    parts += [_text(x(step), height - 6, f"step {step:.0f}", "axis middle") for step in steps]
    for kind, line in lines.items():
        points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in line)
        parts.append(f'<polyline class="line {kind}" points="{points}"/>')
    return _svg(height, "Step time over the run", parts)


def _rectangle(style: str, x: float, y: float, width: float, height: float, hint: str) -> str:
    shape = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" rx="2"'
    return f'<rect class="{style}" {shape}><title>{escape(hint)}</title></rect>'


def _thinned(by_step: dict[int, list[float]]) -> list[tuple[int, float]]:
    """The median over ranks, and over a long run the slowest of each stretch."""
    points = [(step, median(values)) for step, values in sorted(by_step.items())]
    stride = -(-len(points) // _MOST_POINTS)
    return [max(points[i : i + stride], key=lambda p: p[1]) for i in range(0, len(points), stride)]


def _ticks(extent: float, about: int = 8) -> Iterator[float]:
    rough = extent / about
    unit = 10.0 ** math.floor(math.log10(rough))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return (index * stride for index in range(int(extent / stride) + 1))


def _text(x: float, y: float, content: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(content)}</text>'


def _svg(height: int, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH + 16} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
