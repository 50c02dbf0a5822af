"""Real jobs with no bad rank. Their own stopwatches say where the time went."""

from statistics import fmean

import pytest

from tests.support.launching import in_process, report
from torch_otel.model import names

# By case: its cause, the part of the budget that it timed, and a piece of the line that wastes it.
CASES = {
    "slow_dataset": ("input", "data", "time.sleep(seconds)"),
    "steady_prefetcher": ("input", "data", "ready.get()"),
    "restarted_workers": ("worker_start", None, "for batch in loader"),
    "slow_disk": ("checkpoint", "checkpoint", "torch.save("),
    "evaluation_on_rank_0": ("evaluation", "evaluation", "time.sleep(6 * t.waste)"),
    "evaluation_by_loader": ("evaluation", "evaluation", "time.sleep(t.waste)"),
    "changing_shapes": ("compilation", "compilation", "torch.compile("),
    "slow_logging": ("other", "other", "time.sleep(t.waste)"),
    "leak": ("memory_growth", None, None),
}


@pytest.fixture
def trials(run_of):
    return run_of("waste")


def listed(summary):
    return {each["cause"]: each for each in summary["bottlenecks"]}


def assert_near_the_stopwatch(summary, stopwatches, part):
    """The budget is a mean over ranks, in which waiting for a peer's checkpoint, evaluation or
    compilation counts as that activity.
    """
    budget = summary["budget"]
    assert sum(budget["parts"].values()) == pytest.approx(budget["wall"])
    assert budget["wall"] == pytest.approx(fmean(each["wall"] for each in stopwatches), rel=0.1)
    over_ranks = max if part in names.INTERRUPTIONS else fmean
    timed = over_ranks(each.get(part, 0) / each["wall"] for each in stopwatches)
    assert budget["parts"][part] / budget["wall"] == pytest.approx(timed, abs=0.1)


@pytest.mark.parametrize("case", CASES)
def test_the_cause_its_time_and_its_line_are_named(trials, case):
    cause, part, code = CASES[case]
    summary = report(trials.out / case)
    found = listed(summary)[cause]
    if part:
        assert_near_the_stopwatch(summary, trials.results(case), part)
    if code:
        assert found["where"]["file"].endswith("waste_job.py")
        assert code in found["where"]["code"]


@pytest.mark.parametrize("case", ["slow_disk", "evaluation_on_rank_0"])
def test_waiting_for_rank_0_belongs_to_what_it_does_and_makes_no_straggler(trials, case):
    summary = report(trials.out / case)
    assert summary["findings"] == []
    assert listed(summary)[CASES[case][0]]["ranks"] == [0]
    assert "while 1 rank waits" in listed(summary)[CASES[case][0]]["summary"]


@pytest.mark.parametrize("case", ["slow_dataset", "restarted_workers"])
def test_the_cause_is_gone_without_the_waste(trials, case):
    assert CASES[case][0] not in listed(report(trials.out / f"{case}_fixed"))


def test_the_advice_uses_the_jobs_own_facts(trials):
    def found(case):
        return listed(report(trials.out / case))[CASES[case][0]]

    assert "num_workers=0" in found("slow_dataset")["advice"]
    assert "Reviews" in found("slow_dataset")["evidence"][1]
    assert "persistent_workers=True" in found("restarted_workers")["advice"]
    assert "normalize" in found("changing_shapes")["evidence"][0]
    assert "size mismatch" in found("changing_shapes")["evidence"][0]


def test_the_text_opens_with_the_training_share_and_shows_the_line(trials):
    text = in_process("report", trials.out / "slow_disk").stdout
    assert "% of this run was training. Checkpoints took " in text.splitlines()[0]
    assert "in save: torch.save(t.model.state_dict(), Disk())" in text
    assert ". Goodput: " in text


@pytest.mark.parametrize("trainer", ["hugging_face", "lightning"])
def test_a_trainers_evaluation_and_checkpoints_are_named(run_of, trainer):
    run = run_of(trainer)
    summary = report(run.out)
    assert listed(summary).keys() >= {"evaluation", "checkpoint"}
    for part in ("evaluation", "checkpoint"):
        assert_near_the_stopwatch(summary, run.results(trainer), part)
    if trainer == "hugging_face":
        rates = {unit: each["per_second"] for unit, each in summary["throughput"].items()}
        assert rates["tokens"] == pytest.approx(8 * rates["samples"])
        assert summary["flops"]["source"] == "given"
