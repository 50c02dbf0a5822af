import json

import pytest

import torch_otel
from tests.support.building import Builder
from tests.support.launching import in_process, report
from tests.support.recorded import EARLIEST as RUN
from torch_otel.report.sources.attempts import Loaded


def test_the_object_is_the_in_processs_report():
    found = torch_otel.load_report(RUN)
    assert json.loads(json.dumps(found.to_dict())) == report(RUN)
    assert str(found) == in_process("report", RUN).stdout
    assert (found.findings[0].kind, found.findings[0].ranks, found.budget) == (
        "straggler",
        [1],
        None,
    )
    assert "&lt;h1&gt;Rank 1" in found._repr_html_()


def test_its_metrics_are_flat_numbers():
    job = Builder(2).train(20, lambda step, rank: {"data": 0.08}, items=9)
    metrics = torch_otel.Report.of(Loaded(job.analysis().run)).metrics()
    assert (metrics["budget/data"], metrics["throughput/samples"]) == pytest.approx((0.5, 100))
    assert 0.4 < metrics["bottleneck/input"] <= 0.5


def test_a_bottleneck_that_costs_no_time_is_among_its_metrics():
    found = torch_otel.Report.of(Loaded(Builder(2).train(20).analysis().run))
    growth = torch_otel.Bottleneck("memory_growth", 0.0, [0], "", [], "")
    vars(found)["bottlenecks"] = [growth]
    assert found.metrics()["bottleneck/memory_growth"] == 0


@pytest.mark.parametrize("absent", ["absent", "~nobody-at-all/runs"])
def test_bad_input_raises_with_the_cause(absent):
    with pytest.raises(torch_otel.InputError, match="no such file"):
        torch_otel.load_report(RUN, absent)
