import random

import pytest

from tests.support.building import SIDE_THREAD, Builder, slow
from torch_otel.model import names
from torch_otel.report.collected import run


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


@pytest.mark.parametrize("older", [False, True])
def test_waiting_between_steps_counts(older):
    job = Builder(2, older=older)
    for _ in range(20):
        job.step(0, between=0.05).step(1, data=0.05)
    assert job.findings()[0].evidence[2].startswith("Peers wait 50.0 ms")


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


@pytest.mark.parametrize("earlier", [range(0), range(50, 54), range(50, 90), range(20, 400, 9)])
def test_being_late_at_other_times_too_never_clears_a_rank(earlier):
    job = Builder(2).train(500, slow(1, lambda step: step >= 480 or step in earlier, data=0.04))
    (finding,) = job.findings()
    assert (finding.ranks, finding.active, finding.spells[-1][1]) == ([1], True, 499)
    assert earlier != range(50, 90) or finding.spells == [[50, 89], [480, 499]]


def test_a_rank_with_two_causes_has_a_finding_for_each():
    def delays(step, rank):
        return {"data": 0.04 * (step < 60), "gc": 0.04 * (step >= 140)} if rank else {}

    found = [
        (each.id, each.spells, each.active) for each in Builder(2).train(200, delays).findings()
    ]
    assert sorted(found) == [
        ("straggler-data-1", [[1, 59]], False),
        ("straggler-gc-1", [[140, 199]], True),
    ]


def test_ranks_that_take_turns_at_being_slow_for_long_are_both_named():
    job = Builder(2).train(300, lambda step, rank: {"data": 0.04 * (step // 100 == 2 * rank)})
    assert {each.ranks[0]: each.spells for each in job.findings()} == {
        0: [[1, 99]],
        1: [[200, 299]],
    }


@pytest.mark.parametrize(
    ("late", "found"),
    [
        (range(200, 600), True),
        (range(200, 600, 5), True),
        (range(300, 301), False),
        (range(0), False),
    ],
    ids=["steady", "every fifth", "one freak pause", "noise"],
)
@pytest.mark.parametrize("noise", [0, 0.03])
def test_roll_ups_are_judged_as_their_steps_would_be(monkeypatch, late, found, noise):
    monkeypatch.setattr(run, "_MOST_SINGLE_STEPS", 0)
    draw, seconds = random.Random(0), 16 / max(len(late), 1)

    def delays(step, rank):
        return {"forward": draw.uniform(0, noise), "data": seconds * (rank == 1 and step in late)}

    report = Builder(3).train(1000, delays).report(least_rows=32)
    spell = [pytest.approx(200, abs=32), pytest.approx(599, abs=32)]
    assert [(each["ranks"], each["spells"]) for each in report["findings"]] == [
        ([1], [spell])
    ] * found
    assert "communication" not in [each["cause"] for each in report["bottlenecks"]]
    assert report["budget"]["parts"]["communication"] < 0.02 * report["budget"]["wall"]


@pytest.mark.parametrize(
    ("queued", "cores", "verdicts"),
    [
        (0.05, "0-1", ["cpu_contention"]),
        (0.02, "0-1", ["straggler", "cpu_contention"]),
        (0.05, "0", []),
        (0, "0-1", ["straggler"]),
    ],
)
def test_a_rank_that_waits_for_a_core_is_no_straggler(queued, cores, verdicts):
    job = Builder(2, per_host=2)
    job.notes = lambda step, rank: {
        names.RUN_THREADS: 1,
        names.RUN_CORES: cores,
        names.RUN_CPU_QUEUED: 0,
    }
    job.details = slow(1, queued=queued)
    report = job.train(40, slow(1, forward=0.05)).report()
    found = [*report["findings"], *report["bottlenecks"]]
    assert [(each.get("kind", each["cause"]), each["ranks"]) for each in found] == [
        (v, [1]) for v in verdicts
    ]
    assert any("a core on rank 1" in note for note in report["notes"]) == (not verdicts)


@pytest.mark.parametrize(
    ("loading", "peers_loading", "verdict"),
    [(0.2, 0.199, "input"), (0.2, 0.12, "straggler"), (0.11, 0.11, "straggler")],
)
def test_workers_that_set_the_pace_make_a_straggler_only_if_its_peers_are_quicker(
    loading, peers_loading, verdict
):
    job = Builder(2)
    job.details = lambda step, rank: {"loading": loading if rank else peers_loading}
    report = job.train(40, slow(1, data=0.1)).report()
    assert [
        each.get("kind", each["cause"]) for each in report["findings"] + report["bottlenecks"]
    ] == [verdict]


@pytest.mark.parametrize(("seconds", "found"), [(0.02, []), (0.2, [[0]])])
def test_spells_that_all_ranks_have_now_and_then_are_noise(seconds, found):
    def delays(step, rank):
        usual = 0.02 * (step % 100 < 25 and step // 100 % 4 == rank)
        return {"data": seconds if rank == 0 and step >= 775 else usual}

    assert [each.ranks for each in Builder(4).train(800, delays).findings()] == found


def test_ranks_that_take_turns_at_being_far_slower_are_all_named():
    job = Builder(8).train(400, lambda step, rank: {"forward": 0.1 * (step // 100 == rank)})
    assert sorted(rank for each in job.findings() for rank in each.ranks) == [0, 1, 2, 3]


def test_a_straggler_whose_latest_steps_are_still_on_their_way_is_still_active():
    job = Builder(3).train(40, slow(2, data=0.05)).train(20, members=[0, 1], transfer=0.05)
    assert [(each.ranks, each.active) for each in job.findings()] == [([2], True)]


@pytest.mark.parametrize(("cause", "found"), [("forward", []), ("data", [[1]])])
def test_no_rank_is_blamed_for_compute_that_may_hide_a_wait(cause, found):
    job = Builder(2)
    job.notes = lambda step, rank: {names.RUN_UNSEEN_COMMUNICATION: "DeepEP"}
    report = job.train(40, slow(1, **{cause: 0.05})).report()
    assert [each["ranks"] for each in report["findings"]] == found
    assert found or "can't be ruled out: the job uses DeepEP" in report["verdict"]


def test_uneven_generation_blames_no_rank_and_its_tail_is_given():
    job = Builder(2).train(40, lambda step, rank: {"rollout": 0.2 + 0.4 * rank})
    report = job.report()
    ((cause, evidence),) = [(each["cause"], each["evidence"]) for each in report["bottlenecks"]]
    assert (report["findings"], cause) == ([], "rollout")
    assert "waits 200 ms for the longest" in evidence[1]
    assert report["budget"]["parts"]["rollout"] == pytest.approx(40 * 0.6)


@pytest.mark.parametrize(
    ("workers", "loading", "doubts"),
    [(0, 0, False), (2, 0, True), (None, 0, True), (2, 0.11, False)],
)
def test_a_straggler_in_data_says_so_if_its_peers_loaders_may_be_as_slow(workers, loading, doubts):
    job = Builder(2)
    job.notes = lambda step, rank: (
        {} if workers is None else {names.RUN_LOADER + "num_workers": workers}
    )
    job.details = lambda step, rank: {"loading": loading}
    (finding,) = job.train(40, slow(1, data=0.1)).findings()
    assert any("could not be timed" in line for line in finding.evidence) is doubts
