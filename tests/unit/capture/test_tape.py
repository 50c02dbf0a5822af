import json
import sys
import threading

import pytest

from tests.support.rig import Rig
from torch_otel.capture import guard, tape
from torch_otel.model import names, records
from torch_otel.model.sites import WIDTH


def test_threads_that_write_while_another_takes_lose_and_mix_nothing():
    shared, taken, interval = tape.Tape(), [], sys.getswitchinterval()

    def write(name):
        for number in range(20_000):
            shared.write(name, number, number, name)

    writers = [threading.Thread(target=write, args=[name]) for name in "abc"]
    sys.setswitchinterval(1e-5)
    try:
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers) or shared.entries:
            taken += shared.take()
    finally:
        sys.setswitchinterval(interval)
    entries = list(zip(*[iter(taken)] * WIDTH, strict=True))
    for name in "abc":
        assert [e for e in entries if e[0] == name] == [(name, n, n, name) for n in range(20_000)]


@pytest.mark.parametrize("room", [400, 401, 403, 405, 409])
def test_a_tape_that_fills_keeps_its_tail_counts_the_rest_and_gives_no_wrong_row(room, monkeypatch):
    monkeypatch.setattr(tape, "MOST_ENTRIES", room)
    rig = Rig(trace_first=0, trace_every=0, stall_timeout=10).make("main").train(5, waiting=0.02)
    with rig.phase("backward"):
        call = rig.issue()
        rig.turn(3).communication.completed(call)
    rig.update().train(1000, waiting=0.02)
    rig.issue()
    assert len(rig.recorder.tape.entries) <= room * WIDTH
    assert guard.dropped["records"] > 8 * 1000 - room
    (stall,) = rig.turn(30).finish().spans(names.STALL)
    assert [json.loads(each)["sequence"] for each in stall.attributes[names.STALL_IN_FLIGHT]] == [
        1007
    ]
    assert rig.column("step")[-1] == 1005
    assert (set(rig.column("waiting")), set(rig.column("other"))) == ({0.02}, {0})
    (end,) = rig.spans(names.RANK_EXIT)
    assert end.attributes[names.RUN_UNMEASURED + "dropped_records"] == 1
    assert json.loads(end.attributes[names.TRAIL])["odd_steps"] == []


def test_a_tape_that_fills_keeps_what_is_said_once_and_calls_no_hung_call_completed(monkeypatch):
    monkeypatch.setattr(tape, "MOST_ENTRIES", 400)
    rig = Rig(stall_timeout=10).make("main").train(5)
    rig.loop.enter("backward"), rig.issue()
    side = rig.turn(3).on("side").group("1", range(2))
    rig.recorder.add(records.RunNotes({names.RUN_UNSEEN_COMMUNICATION: "a library"}))
    for _ in range(1000):
        rig.all_reduce(0.0001, side)
    (stall,) = rig.on("main").turn(30).finish().spans(names.STALL)
    groups = map(json.loads, stall.attributes[names.STALL_GROUPS])
    assert {each["group"]: each["completed"] for each in groups} == {"0": None, "1": 1000}
    assert rig.spans(names.RANK_EXIT)[0].attributes[names.RUN_UNSEEN_COMMUNICATION] == "a library"


def test_a_closed_tape_keeps_nothing_and_counts_nothing_as_dropped():
    rig = Rig().make("main")
    rig.recorder.retire()
    assert (rig.train(10).recorder.tape.entries, guard.dropped) == ([], {})


def test_calls_that_are_all_different_leave_a_bounded_number_of_sites():
    rig = Rig(trace_first=0, trace_every=0).make("main")
    for size in range(10_000):
        request = records.Request("all_to_all", size)
        rig.communication.completed(rig.communication.issue(request, rig.world, blocking=True))
    assert len(rig.machines["main"].sites) <= 4096
    (calls,) = (
        rig.train(reduces=False).finish().spans(names.RANK_EXIT)[0].attributes[names.RUN_CALLS]
    )
    assert (json.loads(calls)["calls"], json.loads(calls)["size"]) == (10_000, sum(range(10_000)))
