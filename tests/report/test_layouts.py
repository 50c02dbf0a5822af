"""Real Gloo jobs under tensor, pipeline and sharded parallelism."""

import pytest

from tests.support.launching import report


def train(job, layout, *more):
    words = ["--layout", layout, "--steps", 12, "--block-seconds", 0.016, *more]
    return report(job.ranks("parallel_job.py", *words, ranks=4).wait().out)


@pytest.mark.parametrize(
    ("layout", "sizes", "roles"),
    [
        ("tp-fsdp", {"data": 2, "tensor": 2, "pipeline": 1}, {"tensor", "sharded_data"}),
        ("pipeline-fsdp", {"data": 2, "tensor": 1, "pipeline": 2}, {"pipeline", "sharded_data"}),
    ],
)
def test_the_layout_and_the_slow_rank_are_named_and_samples_count_once(job, layout, sizes, roles):
    summary = train(job, layout, "--fault", "slow", "--rank", 2, "--slowdown", 2)
    assert summary["layout"] == sizes
    assert {group["role"] for group in summary["groups"] if not group["inferred"]} >= roles
    assert [finding["ranks"] for finding in summary["findings"]] == [[2]]
    truth = job.results("counters")[0]["samples_per_second"]
    assert summary["throughput"]["samples"]["per_second"] == pytest.approx(truth, rel=0.2)


def test_a_heavy_stage_is_a_bottleneck_and_no_ranks_fault(job):
    # A busy host adds as much to a short sleep as to a long one, which evens the stages out.
    long_blocks = "--block-seconds", 0.08, "--steps", 6
    summary = train(job, "pipeline-fsdp", "--fault", "heavy-stage", *long_blocks)
    assert summary["findings"] == []
    assert (summary["bottlenecks"][0]["cause"], summary["bottlenecks"][0]["ranks"]) == (
        "stage_imbalance",
        [2, 3],
    )


def test_a_lopsided_torchrec_plan_is_named_with_its_heaviest_table(job):
    pytest.importorskip("torchrec")
    summary = report(job.ranks("lopsided_job.py").wait().out)
    (holder,) = job.results("holders")[0]
    (finding,) = summary["findings"]
    assert (finding["ranks"], finding["tables"][0]) == ([holder], "t_f2")
    assert "the sharding plan is the cause" in finding["summary"]
    for column in ("estimated_time", "measured_time"):
        assert max(summary["torchrec"]["ranks"], key=lambda rank: rank[column])["rank"] == holder
