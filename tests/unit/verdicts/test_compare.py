import json

import pytest

from tests.support.launching import in_process
from tests.support.recorded import EARLIEST as OLDER


@pytest.fixture
def runs(run_of):
    return {name: run_of(f"compared_{name}").out for name in ("baseline", "slow", "alone")}


def compare(*arguments):
    result = in_process("compare", "--json", *arguments)
    return result.returncode, json.loads(result.stdout)


def test_a_regression_has_its_cause_its_line_and_what_differed(runs, tmp_path):
    status, found = compare("--html", tmp_path / "page.html", runs["baseline"], runs["slow"])
    assert (status, found["regressed"], found["cause"]) == (0, True, "data")
    assert found["lines"][0]["where"]["code"].endswith("# data")
    assert found["differences"] == [
        {"name": "ddp.bucket_cap_bytes", "baseline": 25 << 20, "candidate": 1 << 20}
    ]
    assert ("data", "all_reduce") in [(each["role"], each["operation"]) for each in found["groups"]]
    assert "mainly in data, at compared_job.py" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("limit", "order", "status"),
    [
        ("5", "baseline slow", 1),
        ("5%", "baseline slow", 1),
        ("900", "baseline slow", 0),
        ("0", "slow baseline", 0),
    ],
)
def test_the_gate_fails_only_above_its_limit(runs, limit, order, status):
    assert compare("--fail-above", limit, *map(runs.get, order.split()))[0] == status


def test_other_world_sizes_and_batches_are_compared_by_the_sample(runs):
    _, found = compare(runs["alone"], runs["baseline"])
    differences = {
        each["name"]: (each["baseline"], each["candidate"]) for each in found["differences"]
    }
    assert (differences["world_size"], differences["loader.batch_size"]) == ((1, 2), (4, 8))
    assert found["scaling_efficiency"] == pytest.approx(0.5 / (1 + found["change"]))
    assert found["improved"]


def test_another_torchrec_plan_is_shown_table_by_table(run_of):
    _, found = compare(run_of("torchrec_table_wise").out, run_of("torchrec_data_parallel").out)
    differences = {each["name"]: each for each in found["differences"]}
    assert "torchrec.plan" in differences
    assert not any(name.startswith("ddp.") for name in differences)
    table = differences["torchrec.table.t_f2"]
    assert table["baseline"].startswith("table_wise, fused, on ranks ")
    assert table["candidate"].startswith("data_parallel, dense, on ranks 0")


def test_a_folder_of_the_first_format_is_compared_as_far_as_it_goes(runs):
    _, found = compare(OLDER, runs["alone"])
    assert (found["regressed"], found["parts"]["evaluation"], found["lines"]) == (True, None, None)
    assert not any(each["name"].startswith("loader") for each in found["differences"])
    assert "older release" in in_process("compare", runs["baseline"], OLDER).stdout


@pytest.mark.parametrize("limit", ["-5", "nan", "five"])
def test_a_limit_that_is_no_percentage_is_refused(limit):
    result = in_process("compare", f"--fail-above={limit}", OLDER, OLDER)
    assert (result.returncode, "not a percentage" in result.stderr) == (2, True)
