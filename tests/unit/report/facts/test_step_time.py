import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.building import SIDE_THREAD, Builder
from torch_otel.model import names
from torch_otel.report.present import tables


def phases(job):
    return job.report()["ranks"][0]["phases"]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("pause", ["checkpoint", "evaluation"])
def test_a_pause_is_shown_as_itself_and_never_as_waiting(pause, size):
    job = Builder(size).train(5, lambda step, rank: {pause: 0.4 * (step == 2)})
    assert (phases(job)[pause], phases(job)["waiting"]) == pytest.approx((0.1, 0))
    assert tables.step_time(job.report()).header[-3:] == ["other", pause, "waiting"]


@pytest.mark.parametrize(("size", "waiting"), [(1, 0), (2, 0.42)])
def test_an_older_folder_says_that_it_cannot_tell_waiting_from_a_checkpoint(size, waiting):
    job = Builder(size, older=True).step(0).step(0, waiting=0.02, checkpoint=0.4)
    assert phases(job)["waiting"] == pytest.approx(waiting)
    assert (phases(job)["checkpoint"], phases(job)["evaluation"]) == (None, None)
    table = tables.step_time(job.report())
    assert table.header[-2:] == ["other", "waiting"]
    assert ("so they count as waiting" in table.footer) == (size > 1)


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from([*names.CAUSES, *names.PAUSES, "between"]), st.floats(0, 5)
        ),
        min_size=1,
        max_size=8,
    )
)
def test_the_parts_add_up_to_the_mean_step_and_its_gap(steps):
    job = Builder(2).step(0, forward=60)
    warmed_up = job.now[0]
    for parts in steps:
        job.step(0, **parts)
    assert sum(phases(job).values()) == pytest.approx(
        (job.now[0] - warmed_up) / len(steps), abs=2e-5
    )


@pytest.mark.parametrize(
    ("name", "more"), [("forward", SIDE_THREAD), ("augment", {}), ("stall", {}), ("rank.exit", {})]
)
def test_a_side_threads_phase_or_a_third_partys_changes_nothing(name, more):
    step = {names.STEP_NUMBER: 0}
    job = Builder(1).span("rank 0", 0, step, seconds=1).span("forward", 0, step, seconds=0.5)
    before = job.report()
    job.span(name, 0, {**step, names.STEP_PHASE: name, **more}, seconds=0.25)
    assert job.report() == {**before, "spans": 3}
    assert phases(job)["forward"] == 0.5
