import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.building import Builder, slow


def anchored(*ranks):
    """Each rank's steps by their anchors: a sequence in group 0, a (group, sequence), or None."""
    job = Builder(len(ranks))
    for rank, anchors in enumerate(ranks):
        for anchor in anchors:
            job.step(rank, ("0", anchor) if isinstance(anchor, int) else anchor)
    return job.analysis()


def sequences(analysis, rank):
    """By the job's step numbers, for the steps that are compared."""
    own, numbering = analysis.run.ranks[rank].steps, analysis.numberings[rank]
    anchors = zip(own.singles.first.tolist(), own.anchors[:, 1].tolist(), strict=True)
    found = {numbering.shared(step): sequence or None for step, sequence in anchors}
    return {step: found[step] for step in analysis.table.only([rank]).first.tolist()}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_merged_step_is_left_out_and_the_rest_line_up(rank):
    counts = [[1, 2, 3, 4, 5]] * 2
    counts[rank] = [1, 2, 4, 5]
    analysis = anchored(*counts)
    assert sequences(analysis, rank) == {0: 1, 1: 2, 4: 5}
    assert sequences(analysis, 1 - rank) == {0: 1, 1: 2, 2: 3, 3: 4, 4: 5}
    assert analysis.steps == 5


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("alone", [None, "a group of its own"])
def test_steps_taken_alone_are_not_the_jobs(rank, alone):
    job = Builder(2)
    for sequence in range(1, 201):
        job.step(rank, alone and (alone, sequence))
    job.train(20, slow(1, lambda step: step >= 10, data=0.05))
    analysis, (finding,) = job.analysis(), job.findings()
    assert (analysis.steps, finding.ranks, finding.details["first_step"]) == (20, [1], 10)
    assert max(analysis.timelines) == 19
    assert {bar.rank for bar in analysis.timelines[finding.step]} == {0, 1}


def test_a_step_with_no_anchor_follows_its_neighbours_only_where_they_agree():
    analysis = anchored([None, 1, None, 2, None, None, 3, None], [1, None, 2, None, 3, None])
    assert sequences(analysis, 0) == {0: 1, 1: None, 2: 2, 4: 3, 5: None}


@pytest.mark.parametrize(
    "ranks",
    [
        ([None] * 4, [None] * 4),
        ([2, 4, 6, 8], [3, 5, 7, 9]),
        ([2, 4, 6, 8], [2, 5, 6, 9]),
        ([1, 2, 3, 4], [None] * 4),
        ([1, 1, 1, 1], [1, 1, 1, 1]),
        ([1, 2, 3, 4], [4, 3, 2, 1]),
        ([("a", n) for n in (1, 2, 3, 4)], [("b", n) for n in (2, 3, 4, 5)]),
    ],
    ids=[
        "none",
        "always one apart",
        "sometimes one apart",
        "one rank's",
        "repeated",
        "contradictory",
        "other groups",
    ],
)
def test_numbers_stand_where_anchors_show_no_shift(ranks):
    analysis = anchored(*ranks)
    for rank, anchors in enumerate(ranks):
        expected = [each[1] if isinstance(each, tuple) else each for each in anchors]
        assert sequences(analysis, rank) == dict(enumerate(expected))


def test_each_group_is_lined_up_by_itself():
    a, b = ([(group, sequence) for sequence in (1, 2, 3)] for group in "ab")
    analysis = anchored(a, [None, *a], [None, None, *b], b)
    assert [sequences(analysis, rank) for rank in range(4)] == [{0: 1, 1: 2, 2: 3}] * 4


def test_a_rank_that_often_skips_its_optimizer_step_is_no_straggler():
    job = Builder(2)
    for sequence in range(1, 61):
        job.step(0, ("0", sequence), waiting=0.05)
        if sequence % 5 != 4:
            job.step(1, ("0", sequence), waiting=0.05, forward=0.1 * (sequence % 5 == 0))
    assert job.findings() == []


def test_a_hang_is_in_the_step_that_all_ranks_share():
    job = Builder(2).step(1).step(1).train(5).stall(0, {"0": 6}, ("0", 6)).stall(1, {"0": 5})
    (finding,) = job.findings()
    assert finding.step == 5
    assert [bar.name for bar in job.analysis().timelines[5]] == ["stall", "stall"]


@given(st.integers(0, 2**32), st.integers(2, 5), st.integers(1, 3))
def test_whatever_ranks_skip_or_add_every_step_gets_its_true_number(seed, size, calls_a_step):
    """In each step, any one rank may merge it into the next, or first take some steps alone."""
    chance, ranks, untouched = random.Random(seed), [[] for _ in range(size)], []
    for step in range(30):
        odd, what = chance.randrange(size), chance.choice(["merge", "alone", *[None] * 6])
        what = None if step == 29 or (step and step - 1 not in untouched) else what
        untouched += [] if what else [step]
        for rank, anchors in enumerate(ranks):
            anchors += [None] * chance.randint(1, 4) * (rank == odd and what == "alone")
            anchors += [(step + 1) * calls_a_step] * (rank != odd or what != "merge")
    analysis = anchored(*ranks)
    assert analysis.steps == 30
    for rank in range(size):
        found = sequences(analysis, rank)
        assert found == {step: (step + 1) * calls_a_step for step in found}
        assert found.keys() >= {step for step in untouched if step - 1 in untouched}
