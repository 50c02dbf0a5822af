"""Real Gloo jobs under tensor, pipeline and sharded parallelism."""

import pytest

from tests.support.launching import report


@pytest.mark.parametrize(
    ("layout", "sizes", "roles"),
    [
        ("tp-fsdp", {"data": 2, "tensor": 2, "pipeline": 1}, {"tensor", "sharded_data"}),
        ("pipeline-fsdp", {"data": 2, "tensor": 1, "pipeline": 2}, {"pipeline", "sharded_data"}),
    ],
)
def test_the_layout_and_the_slow_rank_are_named_and_samples_count_once(
    run_of, layout, sizes, roles
):
    run = run_of(f"slow_{layout}")
    summary = report(run.out)
    assert summary["layout"] == sizes
    assert {group["role"] for group in summary["groups"] if not group["inferred"]} >= roles
    assert [finding["ranks"] for finding in summary["findings"]] == [[2]]
    truth = run.results("counters")[0]["samples_per_second"]
    assert summary["throughput"]["samples"]["per_second"] == pytest.approx(truth, rel=0.2)


def test_a_heavy_stage_is_a_bottleneck_and_no_ranks_fault(run_of):
    summary = report(run_of("heavy_stage").out)
    assert summary["findings"] == []
    assert (summary["bottlenecks"][0]["cause"], summary["bottlenecks"][0]["ranks"]) == (
        "stage_imbalance",
        [2, 3],
    )


def test_a_lopsided_torchrec_plan_is_named_with_its_heaviest_table(run_of):
    run = run_of("torchrec_table_wise")
    summary = report(run.out)
    (holder,) = run.results("holders")[0]
    (finding,) = summary["findings"]
    assert (finding["ranks"], finding["tables"][0]) == ([holder], "t_f2")
    assert "the sharding plan is the cause" in finding["summary"]
    for column in ("estimated_time", "measured_time"):
        assert max(summary["torchrec"]["ranks"], key=lambda rank: rank[column])["rank"] == holder
