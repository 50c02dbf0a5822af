"""The budget and the rules for whole-job waste, on made-up runs whose steps take 100 ms."""

import json
import random

import pytest

from tests.support.building import Builder, slow
from torch_otel.model import names
from torch_otel.report.present import page, summary
from torch_otel.report.sources.attempts import Loaded

MIB = 2**20


def everywhere(when=lambda step: True, **parts):
    return lambda step, rank: parts if when(step) else {}


def run(delays=lambda step, rank: {}, notes=None, *, size=4, steps=41, details=None, **options):
    built = Builder(size)
    built.details = details or built.details
    built.notes = notes or built.notes
    return built.train(steps, delays, **options)


def shares(built):
    return {each["cause"]: each["share"] for each in built.report()["bottlenecks"]}


def place(activity, share, line, code="work()"):
    found = {"file": "/job/train.py", "line": line, "function": "main", "code": code}
    return json.dumps({"activity": activity, "share": share, **found})


def test_a_healthy_job_has_a_budget_and_no_bottleneck():
    report = run().report()
    assert report["bottlenecks"] == []
    assert report["budget"]["wall"] == pytest.approx(4.1)
    assert report["budget"]["goodput"] == pytest.approx(0.9 * 4.1 / (4.1 + 1))


@pytest.mark.parametrize("activity", names.INTERRUPTIONS)
def test_waiting_for_one_ranks_interruption_is_that_activity(activity):
    report = run(slow(0, lambda step: step % 10 == 5, **{activity: 1.0}), transfer=0.002).report()
    parts = report["budget"]["parts"]
    assert (parts[activity], parts["waiting"]) == pytest.approx((4, 0))
    assert parts["communication"] == pytest.approx(41 * 0.002)
    assert report["findings"] == []
    (found,) = report["bottlenecks"]
    assert (found["cause"], found["ranks"]) == (activity, [0])
    assert found["share"] == pytest.approx(4 / report["budget"]["wall"])


def test_waiting_for_a_straggler_is_neither_communication_nor_a_bottleneck():
    report = run(slow(1, data=0.1), size=2).report()
    assert report["budget"]["parts"]["waiting"] == pytest.approx(41 * 0.05)
    assert (report["budget"]["parts"]["communication"], report["bottlenecks"]) == (0, [])


@pytest.mark.parametrize(("cause", "part"), [("input", "data"), ("gc", "gc"), ("other", "other")])
def test_a_part_is_listed_from_a_tenth_of_the_run(cause, part):
    already = 0.01 * (part == "data")
    assert cause in shares(run(everywhere(**{part: 0.013 - already})))
    assert cause not in shares(run(everywhere(**{part: 0.009 - already})))
    expected = (0.05 + already) / 0.15 * 40 / 41
    assert shares(run(everywhere(**{part: 0.05}))) == {cause: pytest.approx(expected)}


def test_work_between_phases_that_keeps_the_gpu_busy_is_no_waste():
    assert shares(run(everywhere(other=0.1), details=everywhere(device_idle=0.01))) == {}


def test_one_long_pause_is_no_habit():
    assert shares(run(lambda step, rank: {"other": 3.0 if step == 20 else 0.001})) == {}


def test_compiling_in_the_first_steps_or_once_more_is_warm_up():
    assert shares(run(everywhere(lambda step: step in (0, 1, 2, 30), compilation=5.0))) == {}


def test_transfer_is_a_bottleneck_only_with_every_ranks_data():
    assert shares(run(transfer=0.1)) == {"communication": pytest.approx(0.5 * 40 / 41)}
    assert shares(run(transfer=0.1, members=[0, 1, 2])) == {}


@pytest.mark.parametrize(("workers", "advice"), [(0, "num_workers=4 or more"), (2, "Give it 9 ")])
def test_the_workers_that_are_advised_follow_from_the_wait(workers, advice):
    loader = {names.RUN_LOADER + "num_workers": workers}
    (found,) = run(everywhere(data=0.3), lambda step, rank: loader).report()["bottlenecks"]
    assert advice in found["advice"]


def test_a_slowdown_has_its_step_and_the_part_that_grew():
    (found,) = run(everywhere(lambda step: step >= 25, backward=0.06)).report()["bottlenecks"]
    assert (found["cause"], found["share"]) == ("slowdown", pytest.approx(0.96 / 5.06))
    assert "From step 25 on, backward grew from 50.0 ms to 110 ms" in found["evidence"][0]


def test_a_gradual_slowdown_is_one_too():
    assert shares(run(lambda step, rank: {"forward": step / 400}))["slowdown"] == pytest.approx(
        0.25, abs=0.05
    )


def test_a_passing_spell_a_late_straggler_or_larger_batches_are_no_slowdown():
    assert shares(run(everywhere(lambda step: 10 < step < 30, forward=0.1))) == {}
    assert shares(run(slow(1, lambda step: step > 20, forward=0.1))) == {}
    ramped = Builder(1)
    for step in range(40):
        ramped.step(0, items=8 if step < 20 else 16, forward=0 if step < 20 else 0.1)
    assert shares(ramped) == {}


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_no_bottleneck(seed):
    draw = random.Random(seed)
    assert shares(run(lambda step, rank: {"forward": draw.expovariate(1 / 0.004)})) == {}


def with_memory(size_at, limit=8192):
    return lambda step, rank: {
        names.MEMORY + "usage.process": size_at(step) * MIB,
        names.MEMORY + "limit.process": limit * MIB,
    }


def test_steady_growth_has_its_rate_and_the_time_left():
    (found,) = run(notes=with_memory(lambda step: 592 + 10 * step)).report()["bottlenecks"]
    assert (found["cause"], found["share"], found["ranks"]) == ("memory_growth", 0, [0, 1, 2, 3])
    assert "100.0 MiB a second" in found["evidence"][0]
    assert "72 seconds" in found["evidence"][1]


@pytest.mark.parametrize(
    "memory",
    [
        with_memory(lambda step: 500 + 900 * (step > 20)),
        with_memory(lambda step: 500 + 30 * min(step, 25)),
        with_memory(lambda step: 500 + step),
        with_memory(lambda step: 500 + 10 * step, limit=2**30),
        lambda s, rank: (
            with_memory(lambda s: 500 + 10 * s)(s, rank) | {names.MEMORY_FILES: 10 * s * MIB}
        ),
    ],
    ids=["a jump", "a cache that fills", "too little", "far from the limit", "a mapped dataset"],
)
def test_other_changes_in_memory_are_no_leak(memory):
    assert shares(run(notes=memory)) == {}


@pytest.mark.parametrize(
    ("threads", "queued", "found"), [(8, 0.5, True), (4, 0.5, False), (8, 0.01, False)]
)
def test_spare_threads_are_a_bottleneck_only_where_they_contend(threads, queued, found):
    def notes(step, rank):
        cpu = {names.RUN_THREADS: threads, names.RUN_CORES: "0-7", names.HOST: "node"}
        return cpu | {names.RUN_CPU_QUEUED: queued * 0.2 * step}

    report = run(
        everywhere(lambda step: step % 8, forward=0.1), notes, size=2, transfer=0.06
    ).report()
    causes = [each["cause"] for each in report["bottlenecks"]]
    assert causes == (["oversubscription"] if found else ["communication"])
    assert found == ("OMP_NUM_THREADS=4" in report["bottlenecks"][0]["advice"])


@pytest.mark.parametrize(
    ("idle", "reads", "causes"),
    [
        (0.095, 0, {"host_bound"}),
        (0.04, 0, set()),
        (0.095, 20, {"host_sync"}),
        (0.04, 2, set()),
        (0.001, 20, set()),
    ],
)
def test_the_host_must_set_the_pace_of_most_of_the_step_and_not_by_reading_back(
    idle, reads, causes
):
    entry = {"calls": 10 * reads, "steps": 10, "waited": 0.5, "lost": 0.3, "place": None}
    notes = {names.RUN_OBSERVED + "reads": [json.dumps(entry)]}
    found = shares(run(notes=lambda step, rank: notes, details=everywhere(device_idle=idle)))
    assert found.keys() == causes


def test_a_stragglers_line_is_where_it_differs_and_not_where_it_spends_most():
    def notes(step, rank):
        own = [place("forward", 0.12, 9)] * (rank == 1)
        return {names.RUN_PLACES: [place("forward", 0.25, 5), place("data", 0.3, 3), *own]}

    (finding,) = run(slow(1, forward=0.02), notes).report()["findings"]
    assert {rank: where["line"] for rank, where in finding["where"].items()} == {"1": 9}


def test_no_line_is_named_where_the_time_is_spread_over_many():
    spread = {names.RUN_PLACES: [place("other", 0.05, line) for line in range(10)]}
    (found,) = run(everywhere(other=0.1), lambda step, rank: spread).report()["bottlenecks"]
    assert found["where"] is None


def test_a_line_of_code_stays_text_in_the_page():
    notes = {names.RUN_PLACES: [place("other", 0.5, 3, "log('<script>')")]}
    built = run(everywhere(other=0.1), lambda step, rank: notes)
    html = page.render(built.report(), built.analysis())
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_a_restart_costs_all_that_lay_outside_the_earlier_steps():
    first, second = run(size=1).analysis(), Builder(1)
    second.now[0] = 34.1  # 29 s after the first attempt's last step, and its own second of set-up
    analysis = second.train(10).analysis()
    budget = summary.summarize(analysis, Loaded(analysis.run, earlier=[first.run]))["budget"]
    assert budget["restart"] == pytest.approx(1 + 29)
    assert budget["goodput"] == pytest.approx(0.9 / (1 + 1 + 30))


def test_an_older_folder_has_no_budget():
    assert Builder(2, older=True).train(10).report()["budget"] is None


def test_a_sweep_is_segments_and_only_a_slowdown_inside_one_counts():
    def notes(step, rank):
        return {names.RUN_SEGMENTS: [60, 120]}

    report = run(lambda step, rank: {"forward": step // 60 * 0.1}, notes, steps=180).report()
    assert [tuple(each.values()) for each in report["segments"]] == [(0, 59), (60, 119), (120, 179)]
    assert report["bottlenecks"] == []
    (found,) = run(
        everywhere(lambda step: 80 <= step < 120, forward=0.2), notes, steps=180
    ).report()["bottlenecks"]
    assert (found["id"], found["spells"], found["active"]) == ("slowdown", [[80, 119]], False)


@pytest.mark.parametrize(
    ("when", "part", "spells", "active"),
    [
        (lambda step: step < 60 or 100 <= step < 130, "data", [[1, 59], [100, 129]], False),
        (lambda step: step % 30 == 15, "checkpoint", [[15, 195]], True),
    ],
)
def test_a_bottleneck_has_its_spells_and_holds_while_it_recurs(when, part, spells, active):
    (found,) = run(everywhere(when, **{part: 0.5}), steps=220, size=1).report()["bottlenecks"]
    assert (found["spells"], found["active"]) == (spells, active)


@pytest.mark.parametrize("has_exited", [False, True])
def test_time_spent_hung_counts_against_goodput_once(has_exited):
    job = run(size=2).stall(0, {"0": 42}, ("0", 42)).stall(1, {"0": 41})
    for rank in (0, 1) if has_exited else ():
        totals = {names.RUN_TIME + part: seconds for part, seconds in job.spent[rank].items()}
        totals |= {
            names.RUN_TIME + "setup": 62.0,
            names.RUN_TEARDOWN: 61.0,
            names.RUN_DURATION: 4.1,
        }
        job.span(names.RANK_EXIT, rank, {**totals, names.ERROR_TYPE: "KeyboardInterrupt"}, error="")
    budget = job.report()["budget"]
    assert (budget["stalled"], budget["setup"]) == pytest.approx((60 + has_exited, 1))
    assert budget["goodput"] == pytest.approx(0.9 * 4.1 / (4.1 + 1 + budget["stalled"]))
    assert run().report()["budget"]["stalled"] == 0


@pytest.mark.parametrize(("seconds", "found"), [(0.016, False), (0.1, True)])
def test_the_worst_jitter_of_many_ranks_is_no_imbalance(seconds, found):
    job = run(lambda step, rank: {"forward": seconds * (rank == step)}, size=64)
    assert ("imbalance" in shares(job)) == found
