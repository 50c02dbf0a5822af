import itertools
import json

import pytest

from tests.support.rig import Rig
from torch_otel.model import records

SIDE_WORK = {
    "a heartbeat": lambda rig: rig.all_reduce(group=rig.group("side", range(2))),
    "a checkpoint": lambda rig: rig.save(0),
    "a prefetcher": lambda rig: rig.fetch(rig.loop.new_loader_pass(), 0),
    "a second model": lambda rig: rig.backward(0).update("side", 0),
}


def stall_lengths(rig):
    return [round(span.attributes["pytorch.stall.duration"]) for span in rig.spans("stall")]


def idle(rig, seconds, meanwhile=lambda rig: None):
    for _ in range(seconds):
        meanwhile(rig.on("side"))
        rig.on("main").turn(after=1)
    return rig


def test_a_stall_is_due_after_the_timeout_and_each_time_that_it_has_doubled():
    rig = idle(Rig(stall_timeout=10).make("main").train(2), 100)
    assert stall_lengths(rig) == pytest.approx([10, 20, 40, 80], abs=4)
    assert {span.attributes["pytorch.step.number"] for span in rig.spans("stall")} == {2}


@pytest.mark.parametrize(
    ("work", "when"),
    [
        *itertools.product(SIDE_WORK, ["between steps", "in a collective"]),
        ("a heartbeat", "before any step"),
    ],
)
def test_another_threads_work_is_no_progress(work, when):
    rig = Rig(stall_timeout=10).make("main", "side").train(0 if when == "before any step" else 2)
    if when != "between steps":
        rig.issue()
    assert stall_lengths(idle(rig, 15, SIDE_WORK[work])) == pytest.approx([10], abs=1)


def test_with_no_steps_any_thread_is_progress():
    assert (
        idle(Rig(stall_timeout=10).all_reduce(), 15, SIDE_WORK["a heartbeat"]).spans("stall") == []
    )


def test_a_stall_lists_another_threads_call_only_if_that_is_stuck_too():
    rig = Rig(stall_timeout=10).make("main").train()
    rig.on("stuck").issue(rig.group("stuck", range(2)))
    rig.on("main").issue()
    idle(rig, 9).on("heartbeat").issue(rig.group("heartbeat", range(2)))
    rig.on("saver").begin_save()
    (stall,) = idle(rig, 3).spans("stall")
    calls = map(json.loads, stall.attributes["pytorch.stall.in_flight"])
    assert [call["group"] for call in calls] == ["0", "stuck"]
    assert "pytorch.stall.reason" not in stall.attributes


def test_a_stall_comes_before_a_device_backends_watchdog_would_abort():
    rig = Rig()
    group = records.Group("1", "1", range(2), "nccl", device_timeout=20)
    rig.issue(rig.communication.new_group(group))
    assert stall_lengths(idle(rig, 12)) == [10]


def test_a_device_that_never_answers_delays_a_stall_by_seconds(monkeypatch):
    monkeypatch.setattr("torch_otel.process.stalls.watchdog.Prober.start", lambda self: None)
    rig = Rig(stall_timeout=10).make("main").train()
    rig.recorder.device.last_mark = rig.now
    (stall,) = idle(rig, 15).spans("stall")
    assert 12 <= stall.attributes["pytorch.stall.duration"] <= 13.1
    assert "pytorch.stall.device" not in stall.attributes
