import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import torch_otel
from tests.report.building import Builder
from tests.support.launching import command, report
from torch_otel.report.load.attempts import Loaded

RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "earliest"


def test_the_object_is_the_commands_report():
    found = torch_otel.load_report(RUN)
    assert json.loads(json.dumps(found.to_dict())) == report(RUN)
    assert str(found) == command("report", RUN).stdout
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


def test_it_can_be_pickled():
    found = torch_otel.load_report(RUN)
    assert pickle.loads(pickle.dumps(found)).to_html() == found.to_html()


@pytest.mark.parametrize("absent", ["absent", "~nobody-at-all/runs"])
def test_bad_input_raises_with_the_cause(absent):
    with pytest.raises(torch_otel.InputError, match="no such file"):
        torch_otel.load_report(RUN, absent)


def test_reading_needs_neither_torch_nor_the_sdk(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "grpc", "opentelemetry.sdk"]))
import torch_otel, torch_otel.cli
run = {str(RUN)!r}
assert torch_otel.load_report(run).steps == 12
for words in (["report", "--html", "a.html", "--perfetto", "a.json"], ["compare", run], ["watch", "--once"]):
    assert torch_otel.cli.main([*words, run]) == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
