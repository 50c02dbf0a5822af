import random

import pytest

from tests.support.building import Builder, slow
from torch_otel.cli import compare as cli
from torch_otel.model import names
from torch_otel.report.compare import pace
from torch_otel.report.compare.side import Side
from torch_otel.report.errors import InputError
from torch_otel.report.present import compared
from torch_otel.report.sources.attempts import Loaded


def job(delays=lambda step, rank: {}, *, size=2, steps=42, items=8, older=False, **more):
    return Builder(size, older=older).train(steps, delays, items=items, **more)


def side(builder):
    return Side(Loaded(builder.analysis().run))


def compare(baseline, candidate):
    return compared.summarize(side(baseline), side(candidate))


def everywhere(**parts):
    return lambda step, rank: parts


def saving(seconds):
    return slow(0, lambda step: step % 20 == 10, checkpoint=seconds)


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        ({"delays": everywhere(data=0.02)}, "data"),
        ({"delays": everywhere(backward=0.02)}, "compute"),
        ({"delays": everywhere(gc=0.02)}, "gc"),
        ({"delays": saving(0.4)}, "checkpoint"),
        ({"transfer": 0.02}, "communication"),
        (
            {"delays": slow(1, lambda step: step % 10 == 5, other=0.2), "size": 4, "items": 4},
            "waiting",
        ),
    ],
)
def test_a_regression_has_its_size_and_cause_and_its_parts_add_up(candidate, cause):
    found = compare(job(), job(**candidate))
    assert (found["regressed"], found["cause"]) == (True, cause)
    assert found["change"] == pytest.approx(0.2)
    assert found["interval"][0] < 0.2 < found["interval"][1]
    assert sum(part["change"] for part in found["parts"].values()) == pytest.approx(0.2)
    back = compare(job(**candidate), job())
    assert (back["regressed"], back["cause"], back["gained_in"]) == (False, None, cause)


def test_warm_up_is_no_change():
    found = compare(job(), job(lambda step, rank: {"compilation": 5.0} if step < 4 else {}))
    assert found["change"] == pytest.approx(0)
    assert found["verdict"].startswith("No change shows")


def test_recompiling_for_most_of_the_run_is_no_warm_up():
    found = compare(job(), job(lambda step, rank: {"compilation": 1.0} if step < 36 else {}))
    assert (found["regressed"], found["cause"]) == (True, "compilation")


def test_pauses_at_the_same_steps_of_both_runs_hide_no_regression():
    def pausing(forward):
        return job(lambda step, rank: {"forward": forward, "other": 2.0 * (step in (7, 30))})

    found = compare(pausing(0), pausing(0.04))
    assert (found["regressed"], found["cause"]) == (True, "compute")


def test_a_wide_interval_is_not_called_no_change():
    found = compare(job(), job(slow(0, lambda step: step == 20, data=3.0)))
    assert found["verdict"].startswith("The runs are too noisy to tell")


def test_a_larger_batch_is_judged_by_the_item():
    found = compare(job(), job(everywhere(forward=0.05), items=16))
    assert (found["per"], found["change"]) == ("samples", pytest.approx(-0.25))
    assert {"name": "samples_per_step", "baseline": 16, "candidate": 32} in found["differences"]


def test_another_world_size_gives_the_scaling_efficiency():
    found = compare(job(), job(size=8, transfer=0.025))
    assert found["scaling_efficiency"] == pytest.approx(0.8)
    assert (found["regressed"], found["change"]) == (False, pytest.approx(1.25 / 4 - 1))
    uncounted = compare(job(items=0), job(size=8, items=0))
    assert (uncounted["per"], uncounted["scaling_efficiency"]) == ("step", None)


def test_against_an_older_run_what_it_cannot_tell_is_null():
    found = compare(job(older=True), job(everywhere(data=0.02)))
    assert (found["cause"], found["change"]) == ("data", pytest.approx(0.2))
    assert found["parts"]["checkpoint"] is found["lines"] is None
    assert any("baseline is from an older release" in note for note in found["notes"])
    everyone_saves = everywhere(checkpoint=0.02)
    assert compare(job(older=True), job(everyone_saves))["cause"] == "checkpoint"
    unknown = compare(job(), job(everyone_saves, older=True))
    assert (unknown["regressed"], unknown["cause"]) == (True, None)


def test_a_short_run_gets_no_verdict_and_an_empty_one_is_refused():
    found = compare(job(), job(everywhere(data=0.1), steps=5))
    assert (found["interval"], found["regressed"], found["cause"]) == (None, False, None)
    with pytest.raises(InputError, match="no steps"):
        side(Builder(2).exit(0))


def test_a_run_that_failed_is_not_compared_in_silence():
    found = compare(job(), job().exit(1, "ValueError"))
    assert found["verdict"].startswith("The candidate did not end well")
    assert (found["baseline"]["failed"], found["candidate"]["failed"]) == (False, True)
    assert "ValueError" in str(found["notes"])


@pytest.mark.parametrize(
    ("candidate", "doubt"),
    [
        (job, None),
        (lambda: job().exit(1, "ValueError"), "hung or failed"),
        (lambda: job(size=3, members=[0, 1]), "ranks missing"),
        (lambda: job(steps=5), "few steps"),
        (lambda: job(slow(0, lambda step: step == 20, data=3.0)), "this noisy"),
    ],
)
def test_the_gate_does_not_pass_what_it_cannot_judge(candidate, doubt):
    sides = side(job()), side(candidate())
    said = cli.doubt(compared.summarize(*sides), 5, *sides)
    assert doubt in said if doubt else said is None


def test_unmeasured_steps_are_compared_by_their_totals():
    graphed = Builder(1)
    for step in range(20):
        totals = {
            names.RUN_DURATION: 11.8,
            names.RUN_WARM_UP: 2.0,
            names.RUN_UNMEASURED + "cuda_graph": 100,
        }
        graphed.span(names.lane(0), 0, {names.STEP_NUMBER: step, **totals}, seconds=0.05)
    found = compare(job(size=1, items=0), graphed)
    assert found["change"] == pytest.approx(0)
    assert set(found["parts"].values()) == {None}


def test_the_jobs_text_stays_text():
    runs = job(), job(everywhere(data=0.02))
    for run, dataset in zip(runs, ("Plain", "<img src=x>\x1b[31m"), strict=True):
        run.spans[-3].attributes[names.RUN_LOADER + "dataset"] = dataset
    sides = list(map(side, runs))
    found = compared.summarize(*sides)
    assert "<img src=x>\\x1b[31m" in compared.render_text(found)
    assert "&lt;img src=x&gt;\\x1b" in compared.render_page(found, *sides)


def test_the_interval_holds_when_slow_spells_last_many_steps():
    draw = random.Random(0)

    def run():
        drift, periods = 0.0, []
        for _ in range(400):
            drift = 0.9 * drift + draw.gauss(0, 0.05)
            periods.append(1 + drift)
        return pace.of(dict(enumerate(periods)), {})

    pairs = [(run(), run()) for _ in range(200)]
    intervals = [pace.interval(b.seconds / a.seconds - 1, a, b) for a, b in pairs]
    assert sum(low < 0 < high for low, high in intervals) >= 186
