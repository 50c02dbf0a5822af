"""Folders that the product wrote on an injected clock, read back."""

import gzip
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import torch_otel
from tests.support import long_runs
from tests.support.launching import ROOT, in_process, report
from tests.support.long_runs import FiledRank, jitter
from torch_otel.export import files, series
from torch_otel.report.result import Report
from torch_otel.report.sources import skimming
from torch_otel.report.sources.reader import Reader

SPELLS = (1, slice(300, 700), 0.03), (1, slice(3900, None), 0.03)


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    return long_runs.write(
        tmp_path_factory.mktemp("run"), jitter(4000, 2, *SPELLS), output_limit=0.5
    )


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    delays = jitter(300, 2, (1, slice(100, 200), 0.03))
    return long_runs.write(tmp_path_factory.mktemp("run"), delays, trace_first=2)


def test_at_the_limit_every_step_is_covered_and_each_spell_is_found(limited):
    assert sum(path.stat().st_size for path in limited.glob("*/rank0.*")) <= 500_000 * 0.85
    found = report(limited)
    coverage, (finding,) = found["coverage"], found["findings"]
    assert (coverage["steps"] + coverage["summarized"], coverage["missing"]) == (4000, [])
    assert 1000 < coverage["summarized"] < 3900
    assert (finding["ranks"], finding["cause"], finding["active"]) == ([1], "data", True)
    assert finding["spells"] == [
        [pytest.approx(300, abs=16), pytest.approx(699, abs=16)],
        [3900, 3999],
    ]
    assert finding["seconds_per_step"] == pytest.approx(0.03, rel=0.05)


def test_a_range_is_never_judged_by_steps_outside_it(limited):
    found = report(limited, "--steps", "701:900")
    assert found["findings"] == []
    first, last = map(int, re.search(r"ask for --steps (\d+):(\d+)", found["verdict"]).groups())
    assert first < 701 < 900 < last
    assert report(limited, "--steps", f"{first}:{last}")["coverage"]["missing"] == []
    assert "ask for --steps" in in_process("report", "--steps", "701:702", limited).stderr


def test_a_spell_in_the_first_steps_is_found_when_they_are_rolled_up(tmp_path):
    long_runs.write(tmp_path, jitter(1500, 2, (1, slice(2, 16), 2.0)), output_limit=0.1)
    assert [each["spells"] for each in report(tmp_path)["findings"]] == [[[2, 15]]]


def test_the_page_marks_each_spell(limited):
    hints = re.findall(
        r"<title>straggler-data-1, from step (\d+)", torch_otel.load_report(limited).to_html()
    )
    assert list(map(int, hints)) == [pytest.approx(300, abs=16), 3900]


def test_skimming_changes_no_verdict(limited, monkeypatch):
    whole = report(limited)
    monkeypatch.setattr(skimming, "_MOST_BYTES", 0)
    monkeypatch.setattr(skimming, "_LEAST_BYTES", 60_000)
    skimmed = report(limited)
    assert skimmed["spans"] < whole["spans"]
    assert (
        skimmed["coverage"]["steps"] < whole["coverage"]["steps"],
        skimmed["coverage"]["missing"],
    ) == (True, [])
    assert np.array(skimmed["findings"][0]["spells"]) == pytest.approx(
        np.array(whole["findings"][0]["spells"]), abs=16
    )
    assert skimmed["budget"]["parts"] == pytest.approx(whole["budget"]["parts"], abs=0.5)


def test_a_row_is_small_and_loads_with_the_line_in_the_docs(short):
    (path,) = short.glob("*/rank1.*.steps.*")
    assert path.stat().st_size / 300 < 70
    line = re.search(
        r"^steps = (pd\..*)", (ROOT / "docs/reference/run-folders.md").read_text(), re.M
    )[1]
    steps = eval(line, {"pd": pd, "json": json, "path": path}).set_index("step")
    assert list(steps.index) == list(range(300))
    assert steps["data"][150] - steps["data"][50] == pytest.approx(30_000, abs=5000)


@pytest.mark.parametrize(
    ("steps", "spells"),
    [(":90", None), ("150:", [[150, 199]]), (" 120 : 139 ", [[120, 139]]), ("210:", None)],
)
def test_a_range_of_steps_is_judged_alone(short, steps, spells):
    found = report(short, "--steps", steps)
    assert [each["spells"] for each in found["findings"]] == [spells] * bool(spells)
    first, last = (
        int(each.strip() or end) for each, end in zip(steps.split(":"), (0, 299), strict=True)
    )
    assert found["coverage"] == {"steps": last - first + 1, "summarized": 0, "missing": []}
    late = len(range(max(first, 100), min(last + 1, 200)))
    assert found["budget"]["wall"] == pytest.approx(
        (last - first + 1) * 0.1025 + late * 0.03, rel=0.02
    )
    assert found["throughput"]["samples"]["per_second"] == pytest.approx(
        8 * (last - first + 1) / found["budget"]["wall"], rel=0.01
    )
    assert spells or found["verdict"] == f"No rank is at fault from step {first} to step {last}."


@pytest.mark.parametrize(
    ("steps", "said"), [("900:", "it took 300"), ("9:3", "not a range"), ("x", "not a range")]
)
def test_a_range_with_no_steps_is_refused(short, steps, said):
    result = in_process("report", "--steps", steps, short)
    assert (result.returncode, said in result.stderr) == (2, True)


def edited(folder, to, pattern, edit):
    for path in shutil.copytree(folder, to / "copy").glob(f"*/{pattern}"):
        path.write_bytes(edit(path.read_bytes()))
    return to / "copy"


@pytest.mark.parametrize(
    "edit",
    [
        gzip.compress,
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.decode().encode("utf-16"),
        lambda text: b"".join(text.splitlines(keepends=True)[::-1]) * 2,
        lambda text: "\n".join(
            json.dumps(json.loads(x), indent=1, sort_keys=True) for x in text.splitlines()
        ).encode(),
    ],
    ids=["gzip", "windows", "utf-16", "reversed and twice", "pretty"],
)
def test_files_that_were_saved_another_way_read_the_same(short, tmp_path, edit):
    def rounded(folder):
        return json.loads(json.dumps(report(folder)), parse_float=lambda text: f"{float(text):.8g}")

    assert rounded(edited(short, tmp_path, "*", edit)) == rounded(short)


def test_the_files_read_the_same_joined_into_one_or_named_by_their_traces(short, tmp_path):
    (tmp_path / "all.jsonl").write_bytes(
        b"".join(path.read_bytes() for path in sorted(short.glob("*/*")))
    )
    assert (
        report(tmp_path / "all.jsonl") == report(*short.glob("*/*.traces.0000.*")) == report(short)
    )


def test_a_torn_last_block_loses_only_itself(short, tmp_path):
    (path,) = short.glob("*/rank1.*.steps.*")
    lost = json.loads(path.read_text().splitlines()[-1])["step"]
    found = report(edited(short, tmp_path, "rank1.*.steps.*", lambda text: text[:-20]))
    assert found["coverage"]["missing"] == [[lost[0], 299]]
    assert found["findings"][0]["spells"] == [[100, 199]]
    assert "cut short" in found["notes"][0]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b'"format":2', b'"format":3', "format 3 is from a newer torch-otel"),
        (b'"data":[', b'"data":["soon",', "data"),
        (b'"data":[', b'"data":[1,', "data has"),
    ],
)
def test_a_block_that_we_cannot_read_is_refused_by_name(short, tmp_path, old, new, said):
    result = in_process(
        "report", edited(short, tmp_path, "*.steps.*", lambda t: t.replace(old, new))
    )
    assert (result.returncode, said in result.stderr) == (2, True)


def test_a_kill_loses_five_seconds_at_most_and_its_counts_of_calls_are_whole(tmp_path):
    rank = FiledRank(tmp_path, 2, 0, trace_first=0, trace_every=0)
    for steps in range(1, 150):
        rank.step(0.1)
        if steps > 50 and steps % 7 == 0:
            assert steps - torch_otel.load_report(tmp_path).steps <= 50
    rank.turn(after=3).turn(after=3).stop()
    (calls,) = (found := report(tmp_path))["collectives"]
    assert (found["steps"], calls["calls"], calls["every_call"]) == (149, 149, True)


def test_reading_as_it_grows_gives_the_same_report_and_a_finding_keeps_its_id(tmp_path):
    ranks = [
        FiledRank(tmp_path, 2, n, output_limit=0.2, trace_first=1, trace_every=0) for n in (0, 1)
    ]
    reader, seen = Reader([str(tmp_path)], None, {}, 0, live=True), []
    for step in range(1, 901):
        late = 0.05 * (100 < step <= 300 or step > 600)
        ranks[0].step(waiting=late)
        ranks[1].step(data=late)
        if step % 100 == 0:
            reader.read()
            seen.append([(each.id, each.active) for each in Report.of(reader.loaded()).findings])
    assert [active for found in seen for _, active in found] == [True] * 2 + [False] * 3 + [
        True
    ] * 3
    assert {name for found in seen for name, _ in found} == {"straggler-data-1"}
    for rank in ranks:
        rank.finish()
    reader.read()
    live = Report.of(reader.loaded())
    assert live.findings[0].spells == [[100, 299], [600, 899]]
    assert live.budget.wall == pytest.approx(
        torch_otel.load_report(tmp_path).budget.wall, rel=1e-12
    )


def test_steps_that_a_full_disk_lost_are_mended_from_the_roll_ups(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    rank = FiledRank(tmp_path, 1, 0, output_limit=1)
    for step in range(3000):
        if step == 100:
            monkeypatch.setattr(series.Series, "take_from", full)
            monkeypatch.setattr(files, "_MOST_UNWRITTEN_BYTES", 100_000)
        if step == 2900:
            monkeypatch.undo()
        rank.step()
    rank.finish()
    coverage = report(tmp_path)["coverage"]
    assert (coverage["summarized"] > 500, coverage["missing"]) == (True, [])


def test_a_clock_that_is_set_back_changes_nothing(tmp_path):
    def run(folder, set_back_s):
        rank = FiledRank(folder, 1, 0, stall_timeout=2)
        for step in range(200):
            if step == 40:
                rank.turn().turn(after=3).epoch_ns -= set_back_s * 10**9
            rank.step()
        rank.turn(after=1).stop()
        found = report(folder)
        del found["ranks"][0]["memory"]  # this process's
        return found

    steady, set_back = run(tmp_path / "a", 0), run(tmp_path / "b", 120)
    assert (steady["findings"], steady["notes"][0]) == ([], "Rank 0 stalled and then went on.")
    assert set_back == steady


@pytest.mark.parametrize("suspended", [[0, 1], [1]])
def test_a_suspension_is_a_pause_and_no_stall_bottleneck_or_straggler(tmp_path, suspended):
    for number in (0, 1):
        rank = FiledRank(tmp_path, 2, number, stall_timeout=100 if len(suspended) == 1 else 10)
        for step in range(60):
            if step % 20 == 10 and number in suspended:
                rank.spend(15).processor.was_suspended(15)
                rank.turn()
            rank.step(waiting=15 * (step % 20 == 10 and number not in suspended))
        rank.finish()
    found = report(tmp_path)
    assert (found["findings"], found["bottlenecks"], len(found["segments"])) == ([], [], 1)
    assert found["budget"]["parts"]["paused"] == pytest.approx(45)
    assert [note for note in found["notes"] if "stalled" in note] == []
