"""Scenes that look like a pattern and are none."""

import json

import pytest

from tests.support.building import Builder
from torch_otel.model import names


def stalled(built, rank, waits, stack="", **trail):
    built.stall(rank, {"0": 20 + waits}, *[("0", 21)] * waits)
    usual = {"step": 20, "out_of_data": False, "odd_steps": [], "odd_steps_since": 2, "passes": []}
    built.spans[-1].attributes.update({names.TRAIL: json.dumps(usual | trail), names.STACK: stack})
    return built


@pytest.mark.parametrize(("loops", "pattern"), [([], "left_early"), (["train.py:9"], None)])
def test_a_rank_that_is_stuck_in_a_loop_of_its_own_has_not_left(loops, pattern):
    built = stalled(
        Builder(2).train(20), 0, True, in_step=True, phase="backward", loops=["train.py:20"]
    )
    assert stalled(built, 1, False, loops=loops).findings()[0].pattern == pattern


@pytest.mark.parametrize(("step", "pattern"), [(19, "skipped_step"), (5, None)])
def test_an_old_skip_in_a_stream_explains_nothing(step, pattern):
    built = Builder(2).train(20).call(0, 22).call(1, 22, "broadcast")
    odd = [{"step": step, "skipped": "backward", "forward": False}]
    assert stalled(stalled(built, 0, True), 1, True, odd_steps=odd).findings()[0].pattern == pattern


@pytest.mark.parametrize(("running", "pattern"), [(2, "world_size"), (4, None)])
def test_ranks_that_are_running_were_launched_whatever_world_size_says(running, pattern):
    built = Builder(4)
    for rank in range(running):
        stalled(built, rank, False, "in init_process_group", launched=2)
    assert built.findings()[0].pattern == pattern
