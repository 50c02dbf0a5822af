"""A rank's own account of its time, with a clock that is moved by hand."""

import json

import pytest

from tests.support.rig import Rig
from torch_otel.capture.system import loader_workers
from torch_otel.model import names, peaks, records
from torch_otel.process.steps.stack_samples import Sample


def at_exit(rig):
    return rig.finish().spans(names.RANK_EXIT)[0].attributes


def seconds(rig):
    found = at_exit(rig)
    return {
        a: found[names.RUN_TIME + a]
        for a in (*names.ACTIVITIES, "setup")
        if found[names.RUN_TIME + a]
    }


def step(rig, loader):
    rig.fetch(loader).train()


def switch_modes(rig, seconds):
    rig.loop.evaluation_began()
    rig.spend(seconds).loop.evaluation_ended()


def test_every_second_from_the_start_to_the_exit_is_in_one_activity():
    rig = Rig(trace_first=0, trace_every=0).spend(5).make("main")
    loader = rig.loop.new_loader_pass()
    for _ in range(300):
        rig.fetch(loader).train(waiting=0.02).spend(0.005).save(0.1).turn()
    expected = {"compute": 27, "data": 3, "communication": 6, "other": 299 * 0.005}
    assert seconds(rig) == pytest.approx({**expected, "checkpoint": 29.9, "setup": 5.105})


def test_work_on_a_batch_before_the_forward_pass_is_compute_and_after_the_update_is_not():
    rig = Rig().make("main")
    loader = rig.loop.new_loader_pass()
    for _ in range(5):
        with rig.spend(0.2).fetch(loader).spend(0.5).phase("forward", 0.04):
            pass
        rig.backward().update()
    spent = seconds(rig)
    assert (spent["compute"], spent["other"]) == pytest.approx((5 * 0.6, 4 * 0.2))
    assert rig.column("other")[1:] == pytest.approx([0.7] * 4)


def test_a_schedules_own_work_between_microbatches_is_compute_and_logging_after_it_is_not():
    rig = Rig().make("main")
    for _ in range(5):
        rig.loop.begin_schedule({}, trains=True)
        for name, pause in (("forward", 0), ("forward", 0.1), ("backward", 0.1)):
            phase = rig.spend(pause).loop.enter(name, {names.MICROBATCH: 0})
            rig.spend(0.01).loop.leave(phase)
        rig.loop.end_schedule()
        rig.spend(0.3).update()
    spent = seconds(rig)
    assert (spent["compute"], spent["other"]) == pytest.approx((5 * 0.24, 5 * 0.3))


def test_a_declared_step_that_we_cannot_see_into_is_compute():
    rig = Rig()
    for _ in range(5):
        declared = rig.spend(0.1).loop.declare_step(explicit=True)
        rig.spend(0.5).all_reduce(0.2)
        declared.end()
    spent = seconds(rig)
    assert (spent["compute"], spent["communication"], spent["other"]) == pytest.approx(
        (2.5, 1, 0.4)
    )


def test_a_change_of_mode_now_and_then_is_evaluation_and_in_every_step_is_not():
    for every, expected in ((5, 4.0), (1, 1.0)):  # the first time, nothing shows a habit yet
        rig = Rig().make("main")
        loader = rig.loop.new_loader_pass()
        for number in range(21):
            step(rig, loader)
            if number % every == every - 1:
                switch_modes(rig, 1.0)
        assert seconds(rig).get("evaluation") == pytest.approx(expected)


def test_evaluation_ends_at_the_next_batch_though_train_comes_after_it():
    rig = Rig().make("main")
    loader = rig.loop.new_loader_pass()
    for _ in range(3):
        step(rig, loader)
    rig.loop.evaluation_began()
    rig.spend(1.0).fetch(loader, 0.5).loop.evaluation_ended()
    spent = seconds(rig.train())
    assert (spent["evaluation"], spent["data"]) == pytest.approx((1.0, 0.53))


def test_a_model_that_is_frozen_for_good_is_no_evaluation():
    rig = Rig().make("main").train(3)
    rig.loop.evaluation_began()
    rig.spend(1.0).train(3).loop.evaluation_ended()
    assert "evaluation" not in seconds(rig.train())


def test_steady_throughput_leaves_out_the_first_steps():
    rig = Rig().make("main")
    loader = rig.loop.new_loader_pass()
    rig.fetch(loader, 3.0).train()
    for _ in range(9):
        step(rig, loader)
    found = at_exit(rig)
    assert found[names.RUN_WARM_UP] == pytest.approx(3.19)
    assert found[names.RUN_WARM_UP_ITEMS + "samples"] == 8


def test_samples_are_counted_by_activity_and_their_table_stays_bounded():
    rig = Rig().make("main").train()
    samples = rig.processor.stack_samples
    for line in range(3000):
        samples._waiting.append(
            Sample(rig.now + 0.01, 0.03, 1, *[records.Place("a.py", line, "f")] * 2)
        )
        samples._waiting.append(
            Sample(rig.now + 0.05, 0.06, 1, *[records.Place("a.py", 1, "g")] * 2)
        )
        rig.train().turn()
        assert len(samples._seconds) <= 512
    first, *rest = map(json.loads, at_exit(rig)[names.RUN_PLACES])
    assert (first["activity"], first["function"], len(rest)) == ("backward", "g", 11)
    assert first["share"] == pytest.approx(2 / 3, abs=0.001)


def test_given_flops_are_divided_among_the_ranks_that_share_a_batch():
    rig = Rig(peak_flops=1e12).make("main")
    rig.communication.role_changed(records.Group("tp", "tp", [0, 1], "gloo", role="tensor"))
    for _ in range(3):
        rig.loop.add_items({"flops": 0.09e12})
        rig.train()
    points = [p for p in rig.turn(after=5).processor.points() if p[0] is names.FLOPS_UTILIZATION]
    ((_, utilization, labels),) = points
    assert (utilization, labels[names.FLOPS_SOURCE]) == (pytest.approx(0.5), "given")


@pytest.mark.parametrize(
    ("name", "tera"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA A10-4Q", None),
        ("NVIDIA H20", 148),
        ("AMD Instinct MI250X/MI250", 191.5),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_peak_is_found_by_whole_words_of_the_devices_name(name, tera):
    assert peaks.of(name) == (tera and tera * 1e12)


def test_only_the_workers_of_a_loader_that_feeds_training_are_counted(monkeypatch):
    rig, read = Rig().make("main"), set()
    monkeypatch.setattr(loader_workers, "work_of", lambda pids: read.update(pids) or {})
    training, evaluation = rig.loop.new_loader_pass(), rig.loop.new_loader_pass()
    rig.loop.loader_started_workers(training, [1, 2])
    rig.fetch(training).train()
    rig.loop.loader_started_workers(evaluation, [3])
    rig.fetch(evaluation, under_no_grad=True).fetch(evaluation, error=StopIteration())
    rig.fetch(training).train().turn(3).turn(1)
    assert read == {1, 2}
