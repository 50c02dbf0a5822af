import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.building import Builder
from torch_otel.model import names


def samples(job):
    return job.report()["throughput"]["samples"]


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("part", ["data", "evaluation", "checkpoint"])
def test_the_rate_is_over_wall_time_though_only_steps_near_a_pause_are_traced(part, older):
    job = Builder(2, older=older)
    for step in range(50):
        paused = step % 10 == 5
        for rank in (0, 1):
            job.step(rank, items=32, traced=paused, **{part: 1.0 * paused})
    assert samples(job)["per_second"] == pytest.approx(2 * 50 * 32 / 10)
    assert samples(job)["estimated"] == older


@given(st.integers(0, 2**32))
def test_the_rate_is_exact_for_any_batches_sampling_and_order_of_spans(seed):
    chance, job = random.Random(seed), Builder(3)
    for rank in range(3):
        for _ in range(chance.randint(1, 20)):
            job.step(
                rank,
                items=chance.randint(1, 99),
                traced=chance.random() < 0.2,
                data=chance.random(),
            )
    chance.shuffle(job.spans)
    assert samples(job)["per_second"] == pytest.approx(
        sum(job.items[rank] / job.now[rank] for rank in range(3))
    )
    assert not any("add_items" in note for note in job.report()["notes"])


def test_the_latest_totals_count_even_if_they_are_the_smaller():
    job = Builder(1).step(0, items=1000, forward=50)
    job.span(
        names.RANK_EXIT, 0, {names.RUN_DURATION: 2.0, names.RUN_ITEMS + "samples": 10}, seconds=2
    )
    assert samples(job)["per_second"] == 5


def test_with_no_items_or_no_time_there_is_no_rate():
    report = Builder(1).step(0).report()
    assert (report["throughput"], "add_items" in report["notes"][0]) == ({}, True)
    instant = {names.RUN_DURATION: 0.0, names.RUN_ITEMS + "samples": 1}
    assert Builder(1).span(names.RANK_EXIT, 0, instant).report()["throughput"] == {}
