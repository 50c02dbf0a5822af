"""Pipelines that no library declares. True gains come from making the job again without the fault."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import pipelines
from tests.support.building import Builder
from torch_otel.model import names, outline
from torch_otel.model.outline import Outline, Request
from torch_otel.report import detectors
from torch_otel.report.collected.run import Stage
from torch_otel.report.facts.layout import roles
from torch_otel.report.facts.replay.graph import Graph


def even(rank):
    return 0.01


def gain(slow, fixed):
    return pytest.approx(
        1 - pipelines.step_seconds(*fixed) / pipelines.step_seconds(*slow), abs=0.01
    )


def causes(summary):
    return [(each["cause"], each["ranks"]) for each in summary["bottlenecks"]]


@given(st.integers(2, 4), st.integers(1, 3), st.integers(1, 5), st.randoms(use_true_random=False))
def test_a_step_replays_to_its_real_length_after_packing(stages, replicas, microbatches, noise):
    seconds = [noise.uniform(0.005, 0.05) for _ in range(stages * replicas)]
    made = pipelines.outlines(stages, replicas, microbatches, seconds.__getitem__)
    read = {rank: outline.unpack(outline.pack(each)) for rank, each in made.items()}
    graph = Graph(read, {rank: 3 * microbatches * seconds[rank] for rank in made}, made[0].seconds)
    transfers = 2 * (stages + microbatches) * pipelines.TRANSFER_S  # whose ends no sender saw
    assert graph.run() == pytest.approx(made[0].seconds, rel=0.05, abs=transfers)


def test_a_delay_that_a_rank_absorbs_by_finishing_early_costs_nothing():
    made = pipelines.outlines(2, 1, 4, even)
    own = {0: 0.12, 1: 0.12}
    step = Graph(made, own, made[0].seconds).run()
    # The last stage is through 20 ms before the first, and has its first input 10 ms into the next.
    assert Graph(made, own | {1: 0.145}, step).run() == pytest.approx(step)
    assert Graph(made, own | {0: 0.145}, 1).run() == pytest.approx(step + 0.025)


@given(st.integers(0, 150))
def test_an_outline_that_was_cut_is_refused(length):
    with pytest.raises(ValueError, match=r"."):
        outline.unpack(outline.pack(pipelines.outlines(2, 2, 8, even)[0])[:length])


def test_a_healthy_pipeline_has_its_layout_and_counts_each_sample_once():
    summary = pipelines.job(4, 2, 32, even).report()
    assert (summary["findings"], summary["bottlenecks"]) == ([], [])
    assert summary["layout"] == {"data": 2, "tensor": 1, "pipeline": 4}
    assert {(each["group"][:2], each["role"], each["inferred"]) for each in summary["groups"]} == {
        ("pp", "pipeline", True),
        ("dp", "data", True),
    }
    rate = 2 * 8 / pipelines.step_seconds(4, 2, 32, even)
    assert summary["throughput"]["samples"]["per_second"] == pytest.approx(rate)
    assert summary["pipeline"]["theoretical_bubble"] == pytest.approx(3 / 35)


def test_stages_are_inferred_however_many_microbatches_there_are():
    assert pipelines.job(3, 1, 256, even, steps=2).report()["layout"]["pipeline"] == 3


@pytest.mark.parametrize("culprit", range(4))
def test_one_slow_rank_of_two_stages_and_two_replicas_is_named_alone_and_priced(culprit):
    shape = 2, 2, 16, lambda rank: 0.015 if rank == culprit else 0.01
    summary = pipelines.job(*shape).report()
    (finding,) = summary["findings"]
    assert (finding["ranks"], causes(summary)) == ([culprit], [])
    assert finding["share"] == gain(shape, (2, 2, 16, even))
    assert summary["replay"]["gains"]["ranks"][0]["rank"] == culprit


def test_a_slow_rank_that_hides_behind_a_heavy_stage_is_worth_little():
    shape = 2, 2, 16, [0.013, 0.01, 0.02, 0.02].__getitem__
    summary = pipelines.job(*shape).report()
    (finding,) = summary["findings"]
    assert finding["ranks"] == [0]
    assert finding["share"] == gain(shape, (2, 2, 16, [0.01, 0.01, 0.02, 0.02].__getitem__))
    assert causes(summary) == [("stage_imbalance", [2, 3])]
    assert summary["verdict"] == summary["bottlenecks"][0]["summary"]


@pytest.mark.parametrize("stage", range(4))
def test_a_heavy_stage_is_no_straggler_and_is_priced_by_balancing(stage):
    shape = 4, 2, 16, lambda rank: 0.018 if rank // 2 == stage else 0.01
    summary = pipelines.job(*shape).report()
    assert (summary["findings"], causes(summary)) == (
        [],
        [("stage_imbalance", [2 * stage, 2 * stage + 1])],
    )
    assert summary["bottlenecks"][0]["share"] == gain(shape, (4, 2, 16, lambda rank: 0.012))
    assert f"Move 33% of stage {stage}'s work" in summary["bottlenecks"][0]["advice"]


def test_a_bubble_is_priced_by_twice_the_microbatches():
    summary = pipelines.job(4, 1, 2, lambda rank: 0.04).report()
    assert causes(summary) == [("pipeline_bubble", [0, 1, 2, 3])]
    assert summary["pipeline"]["bubble"] == pytest.approx(0.6, abs=0.01)
    assert summary["bottlenecks"][0]["share"] == gain(
        (4, 1, 2, lambda rank: 0.04), (4, 1, 4, lambda rank: 0.02)
    )


def test_a_replay_that_is_far_from_the_real_step_prices_nothing():
    summary = pipelines.job(2, 2, 16, [0.015, 0.01, 0.01, 0.01].__getitem__, stretch=1.3).report()
    assert summary["replay"]["error"] < -0.1
    assert (summary["replay"]["lost"], summary["findings"][0]["share"], causes(summary)) == (
        None,
        None,
        [],
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("spread", "expected"), [(0.2, ["imbalance"]), (0.004, [])])
def test_work_that_varies_at_random_blames_no_rank(seed, spread, expected):
    noise = random.Random(seed)
    summary = Builder(4).train(40, lambda *_: {"forward": noise.uniform(0, spread)}).report()
    assert (summary["findings"], [cause for cause, _ in causes(summary)]) == ([], expected)


@pytest.mark.parametrize(("uneven", "expected"), [(0.012, []), (0.08, [True])])
def test_one_long_pause_makes_no_straggler_or_imbalance_and_is_not_the_cause_of_one(
    uneven, expected
):
    def delays(step, rank):
        return {"forward": uneven * (step % 2 == rank), "gc": 5.0 * ((step, rank) == (7, 0))}

    summary = Builder(2).train(30, delays).report()
    said = [each["summary"] for each in summary["bottlenecks"] if each["cause"] == "imbalance"]
    assert (summary["findings"], ["mainly in forward" in each for each in said]) == ([], expected)


@pytest.mark.parametrize(
    ("calls", "role"),
    [
        ([("all_reduce", 0.5)] * 2 + [("all_reduce", 1.5)], "tensor"),
        ([("all_to_all", 0.5)] * 2 + [("all_to_all", 1.5)], "expert"),
        ([("all_gather", 0.5), ("reduce_scatter", 1.5)], "sharded_data"),
        ([("all_reduce", 1.5)], "data"),
        ([("broadcast", 0.5)], None),
    ],
)
def test_a_role_follows_from_traffic_or_stays_unknown(calls, role):
    made = [(Request(name, "g", None, "other", 4096), 1, at, None) for name, at in calls]
    step = Outline(2, [("forward", 0, 1), ("backward", 1, 2)], made, [])
    assert roles.of_collectives(step).get("g") == role


@pytest.mark.parametrize("missing", [0, 2, 4])
def test_a_missing_rank_makes_no_straggler_of_a_heavier_stage(missing):
    builder = pipelines.job(4, 2, 8, lambda rank: 0.013 if rank >= 6 else 0.01)
    whole = builder.report()["throughput"]
    builder.spans = [span for span in builder.spans if span.attributes[names.RANK] != missing]
    summary = builder.report()
    assert (
        [f for f in summary["findings"] if f["kind"] == "straggler"],
        summary["throughput"],
    ) == ([], whole)


def test_a_ring_among_a_stages_ranks_does_not_hide_the_pipeline():
    made = pipelines.outlines(3, 2, 4, even)
    for rank, each in made.items():
        start = each.phases[0][1] + 0.001
        for name in ("send", "recv"):
            each.calls.append(
                (
                    Request(name, f"ring{rank // 2}", rank ^ 1, "other", 4096),
                    1,
                    start,
                    start + 0.001,
                )
            )
    assert [chain for chain, _ in roles.pipelines(made).chains] == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("steps", [2, 3, 5])
def test_one_slow_rank_never_makes_its_stage_heavy(steps):
    builder = pipelines.job(2, 2, 8, lambda rank: 0.03 if rank == 3 else 0.01, steps=steps)
    assert causes(builder.report()) == []


def test_a_light_stage_is_named_as_such():
    (found,) = pipelines.job(4, 2, 16, lambda rank: 0.002 if rank >= 6 else 0.01).report()[
        "bottlenecks"
    ]
    assert (found["ranks"], "stage 3 has only 20%" in found["summary"]) == (
        [0, 1, 2, 3, 4, 5],
        True,
    )


def test_stragglers_beyond_those_listed_are_no_imbalance():
    noise = random.Random(1)
    builder = Builder(64).train(
        12, lambda _, rank: {"forward": 0.05 * (rank < 24) + noise.uniform(0, 0.002)}
    )
    assert causes(builder.report()) == []


@pytest.mark.parametrize(
    ("forward", "blamed"),
    [
        ([8, 10, 10, 10], []),
        ([8, 15, 10, 10], [[1]]),
        ([15, 10, 10, 10], [[0]]),
        ([10, 10, 10, 15], []),
    ],
)
def test_lone_stages_with_equal_parameters_are_peers_but_the_ends_are_no_yardstick(forward, blamed):
    analysis = pipelines.job(4, 1, 8, lambda rank: forward[rank] / 1000).analysis()
    for number, rank in analysis.run.ranks.items():
        rank.pipeline = Stage("ScheduleGPipe", 4, 8, [number], 1000)
    assert [finding.ranks for finding in detectors.diagnose(analysis)] == blamed
