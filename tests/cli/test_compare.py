import json

import pytest

from tests.support.launching import ROOT, Job, command

OLDER = ROOT / "tests" / "fixtures" / "format-1" / "earliest"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(*words, ranks=2):
        with Job(tmp_path_factory.mktemp("job")) as job:
            return (
                job.ranks(
                    "compared_job.py", "--steps", 32, *words, ranks=ranks, stack_sample_rate=20
                )
                .wait()
                .out
            )

    return {
        "baseline": run(),
        "slow": run("--part", "data", "--extra", 0.05, "--bucket", 1),
        "alone": run("--batch", 4, ranks=1),
    }


def compare(*arguments):
    result = command("compare", "--json", *arguments)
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


def test_another_torchrec_plan_is_shown_table_by_table(tmp_path):
    pytest.importorskip("torchrec")
    for sharding in ("table_wise", "data_parallel"):
        with Job(tmp_path / sharding) as job:
            job.ranks("lopsided_job.py", sharding).wait()
    _, found = compare(tmp_path / "table_wise", tmp_path / "data_parallel")
    differences = {each["name"]: each for each in found["differences"]}
    assert "torchrec.plan" in differences
    assert not any(name.startswith("ddp.") for name in differences)
    table = differences["torchrec.table.t_f2"]
    assert table["baseline"].startswith("table_wise, fused, on ranks ")
    assert table["candidate"].startswith("data_parallel, dense, on ranks 0")


def test_a_folder_of_the_first_format_is_compared_as_far_as_it_goes(runs):
    # Its samples take under half as long as these, so a busy host can only widen the gap.
    _, found = compare(OLDER, runs["alone"])
    assert (found["regressed"], found["parts"]["evaluation"], found["lines"]) == (True, None, None)
    assert not any(each["name"].startswith("loader") for each in found["differences"])
    assert "older release" in command("compare", runs["baseline"], OLDER).stdout


@pytest.mark.parametrize("limit", ["-5", "nan", "five"])
def test_a_limit_that_is_no_percentage_is_refused(limit):
    result = command("compare", f"--fail-above={limit}", OLDER, OLDER)
    assert (result.returncode, "not a percentage" in result.stderr) == (2, True)
