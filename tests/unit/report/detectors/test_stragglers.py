import random

import pytest

from tests.support.building import SIDE_THREAD, Builder, slow
from torch_otel.model import names


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("cause", names.CAUSES)
def test_a_steady_delay_gives_its_rank_cause_and_cost(cause, older):
    (finding,) = Builder(4, older=older).train(20, slow(2, **{cause: 0.025})).findings()
    assert (finding.kind, finding.ranks, finding.hosts, finding.cause) == (
        "straggler",
        [2],
        ["node2"],
        cause,
    )
    assert finding.details == pytest.approx(
        {"share": 0.2, "seconds_per_step": 0.025, "steps": 19, "first_step": 1}, rel=0.01
    )
    assert (
        finding.evidence[2]
        == "Peers wait 25.0 ms in collectives in such a step, and it waits 0.00 ms."
    )


@pytest.mark.parametrize(
    ("steps", "late", "seconds", "found"),
    [
        (20, range(20), 0.0045, False),
        (20, range(20), 0.0055, True),
        (100, range(40, 50), 0.01, False),
        (100, range(40, 70), 0.01, True),
        (100, range(92, 100), 0.01, True),
        (100, range(96, 100), 0.01, False),
        (300, range(40, 95), 0.01, True),
        (4, range(4), 0.05, True),
        (4, range(4), 0.01, False),
        (3, range(3), 0.05, False),
        (20, range(1), 60, False),
    ],
)
def test_a_delay_must_be_large_and_lasting_enough(steps, late, seconds, found):
    job = Builder(2).train(steps, slow(1, late.__contains__, data=seconds))
    assert job.verdicts() == [("straggler", [1], "data")] * found


def test_a_delay_must_be_a_share_of_a_long_step():
    def job(seconds):
        return Builder(2).train(20, lambda step, rank: {"forward": 1 + seconds * rank})

    assert (job(0.04).verdicts(), job(0.05).verdicts()) == ([], [("straggler", [1], "forward")])


def test_recurring_pauses_count_unless_they_are_logging_or_everyones():
    (finding,) = Builder(3).train(100, slow(1, lambda step: step % 10 == 5, gc=0.2)).findings()
    assert (finding.ranks, finding.cause, finding.details["steps"]) == ([1], "gc", 10)
    assert Builder(3).train(100, slow(0, lambda step: step % 10 == 5, other=0.2)).findings() == []
    assert (
        Builder(3).train(100, lambda step, rank: {"gc": 0.2 * (step % 9 == 3 * rank)}).findings()
        == []
    )


@pytest.mark.parametrize("seed", range(10))
def test_noise_makes_no_straggler_and_hides_none(seed):
    noise = random.Random(seed)

    def job(seconds):
        return Builder(4).train(
            60,
            lambda step, rank: {"forward": noise.uniform(0, 0.008), "data": seconds * (rank == 3)},
        )

    assert (job(0).verdicts(), job(0.02).verdicts()) == ([], [("straggler", [3], "data")])


@pytest.mark.parametrize(
    ("peer", "found"), [("waiting", True), ("checkpoint", False), ("evaluation", False)]
)
def test_peers_must_really_wait(peer, found):
    job = Builder(2)
    for _ in range(20):
        job.step(0, **{peer: 0.05}).step(1, data=0.05)
    assert job.verdicts() == [("straggler", [1], "data")] * found


@pytest.mark.parametrize("pause", ["checkpoint", "evaluation"])
def test_a_rank_that_pauses_for_everyone_is_no_straggler(pause):
    assert Builder(2).train(20, slow(0, **{pause: 0.5})).findings() == []


@pytest.mark.parametrize(
    ("older", "said"), [(False, "Peers wait 50.0 ms"), (True, "Peers wait up to 50.0 ms")]
)
def test_waiting_between_steps_counts_and_an_older_folder_gives_only_its_bound(older, said):
    job = Builder(2, older=older)
    for _ in range(20):
        job.step(0, between=0.05).step(1, data=0.05)
    assert job.findings()[0].evidence[2].startswith(said)


@pytest.mark.parametrize(("thread", "blamed"), [(SIDE_THREAD, [3]), ({}, [3, 2])])
def test_ranks_are_compared_in_the_groups_that_their_training_threads_use(thread, blamed):
    job = Builder(4)
    for rank in range(4):
        job.call(rank, 1, group="world", more=thread)
    for sequence in range(1, 21):
        for rank, (group, extra) in enumerate([("a", 0), ("a", 0), ("b", 0.02), ("b", 0.05)]):
            job.call(rank, sequence, group=group)
            job.step(rank, (group, sequence), forward=extra, waiting=0.05 - extra)
    assert [finding.ranks[0] for finding in job.findings()] == blamed
