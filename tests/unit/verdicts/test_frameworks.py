"""Real frameworks, unmodified, held against their own counters. `make test-frameworks` runs them live."""

import pytest

from tests.jobs.frameworks.planted import DELAY_S
from tests.support.cases import FRAMEWORKS
from tests.support.launching import report

PIPELINES = ["torchtitan-interleaved", "megatron-pipeline"]


@pytest.fixture
def healthy(run_of):
    def get(name):
        run = run_of(f"framework_{name}_healthy")
        return report(run.out), run.results("counted")[0]

    return get


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_healthy_run_is_cleared_and_counted_as_the_framework_counts_it(healthy, name):
    summary, counted = healthy(name)
    assert summary["findings"] == summary["correctness"] == []
    assert not any("NaN" in note for note in summary["notes"])
    assert "host_sync" not in [each["cause"] for each in summary["bottlenecks"]]
    assert summary["steps"] == counted["steps"]
    for unit in counted.keys() & {"samples", "tokens"}:
        total = summary["throughput"][unit]["per_second"] * summary["budget"]["wall"]
        assert total == pytest.approx(counted[unit], rel=0.1)


@pytest.mark.parametrize("name", sorted(FRAMEWORKS.keys() - PIPELINES))
def test_the_slow_rank_is_named_with_what_it_loses(run_of, name):
    (finding,) = report(run_of(f"framework_{name}_slow").out)["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("straggler", [1], "forward")
    assert finding["seconds_per_step"] == pytest.approx(DELAY_S, rel=0.15)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_has_a_bubble_and_its_slow_stage_is_named(run_of, healthy, name):
    summary, _ = healthy(name)
    assert summary["layout"]["pipeline"] == 2
    assert 0 < summary["pipeline"]["bubble"] < 0.5
    slow = report(run_of(f"framework_{name}_slow").out)
    assert {each["cause"]: each["ranks"] for each in slow["bottlenecks"]}["stage_imbalance"] == [1]


def test_rollouts_take_the_share_that_a_stopwatch_gives(healthy):
    summary, counted = healthy("trl")
    share = summary["budget"]["parts"]["rollout"] / summary["budget"]["wall"]
    assert share == pytest.approx(counted["rollout"], abs=0.1)
    assert summary["bottlenecks"][0]["cause"] == "rollout"
