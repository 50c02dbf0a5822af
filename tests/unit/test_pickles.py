"""Old pickles load, and new ones name only public paths."""

import pickle
import pickletools

import pytest

import torch_otel
from tests.support.recorded import FIXTURES


def stored(name):
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("release", ["earliest", "0.1.0"])
def test_what_a_release_pickled_loads(release):
    old = stored(release)
    assert (type(old["ddp"]), old["ddp"].bucket_sizes) == (torch_otel.DDPLoggingData, [20])
    assert old["counter"] is torch_otel.wait_counter("io")


def test_an_old_report_still_gives_its_findings_text_and_page():
    old = stored("0.1.0")
    report, (finding,) = old["report"], old["report"].findings
    assert (type(finding), finding.kind, finding.where["1"].code) == (
        torch_otel.Finding,
        "hang",
        "time.sleep(3600)",
    )
    assert str(report).startswith(report.verdict)
    assert f"<h1>{report.verdict[:6]}" in report.to_html()
    assert type(old["error"]) is torch_otel.InputError


def test_new_pickles_name_nothing_below_the_package():
    reports = [
        torch_otel.load_report(FIXTURES / "format-1" / each) for each in ("hang", "pipeline")
    ]
    data = pickle.dumps([stored("0.1.0"), reports, torch_otel.instrument], protocol=2)
    named = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    ours = {name for name in named if "otel" in name}
    assert {name.partition(" ")[0] for name in ours} == {"torch_otel"}
    assert len(ours) == 9
    for before, after in zip(reports, pickle.loads(data)[1], strict=True):
        assert (after.to_html(), after.to_dict(), after.findings, after.metrics()) == (
            before.to_html(),
            before.to_dict(),
            before.findings,
            before.metrics(),
        )
