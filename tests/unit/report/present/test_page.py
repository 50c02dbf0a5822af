import re

import pytest

from tests.support import pipelines
from tests.support.building import Builder, slow
from torch_otel.report.present import grid
from torch_otel.report.present import page as pages


def test_text_is_escaped_once_in_findings_tables_and_drawings():
    nasty, shown = '<b a="{{ 1 }}">&\ud83d', "&lt;b a=&#34;{{ 1 }}&#34;&gt;&amp;\\ud83d"
    job = Builder(2).train(10, slow(1, data=0.05), group=nasty)
    job.stall(0, {nasty: 11}, (nasty, 11)).stall(1, {nasty: 10}).call(0, 11, group=nasty, error="x")
    drawn = pages.render(job.report(), job.analysis())
    assert "<b a" not in drawn
    for tag in ("h1", "td", "title"):
        assert re.search(f"<{tag}[^<]*{re.escape(shown)}", drawn)


def test_the_grid_has_a_cell_for_each_rank_and_a_band_for_each_stage():
    job = pipelines.job(2, 3, 4, lambda rank: 0.02 if rank == 4 else 0.01)
    chart = grid.draw(job.analysis(), {4})
    assert [box.hint.partition(":")[0] for box in chart.boxes] == [f"rank {n}" for n in range(6)]
    assert [box.style == "culprit" for box in chart.boxes] == [n == 4 for n in range(6)]
    first, second = ({box.y for box in band} for band in (chart.boxes[:3], chart.boxes[3:]))
    assert len(first) == len(second) == 1
    assert first != second


def test_the_grid_marks_a_heavy_stage_though_it_has_no_peers():
    chart = grid.draw(pipelines.job(2, 1, 4, lambda rank: 0.01).analysis(), set(), heavy={1})
    assert [box.style for box in chart.boxes] == ["compute", "warm"]


def test_a_world_too_large_to_draw_gets_no_grid():
    analysis = Builder(2).train(2).analysis()
    analysis.run.world_size = 10**6
    assert grid.draw(analysis, set()) is None


def test_a_thousand_cells_stay_inside_the_drawing_and_apart():
    chart = grid.draw(Builder(1024, per_host=8).train(2).analysis(), set())
    assert len({(box.x, box.y) for box in chart.boxes}) == 1024
    assert all(b.x + b.width <= chart.width and b.y + b.height <= chart.height for b in chart.boxes)


def test_the_budget_is_drawn_to_scale_between_the_verdict_and_the_advice():
    job = Builder(2).train(10, lambda step, rank: {"data": 0.08})
    drawn = pages.render(job.report(), job.analysis())
    assert drawn.index("<h1>") < drawn.index("Where the time went") < drawn.index("Next:")
    data, compute = (
        float(re.search(f'<rect class="{part}".*? width="(.*?)"', drawn)[1])
        for part in ("data", "compute")
    )
    assert data == pytest.approx(compute, rel=0.01)
