"""A step's parts add up to its wall time, and no other thread's work changes them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rig import Rig
from torch_otel.model import names
from torch_otel.process.steps import timeline

PARTS = (*names.CAUSES, *names.PAUSES)
OWN = ["fetch", "forward", "backward", "reduce", "wait", "save", "collect", "update", "idle"]
SIDE = ["heartbeat", "begin call", "end call", "begin save", "end save", "train", "wait", "fetch"]
SECONDS = st.sampled_from([0.0, 0.001, 0.25, 3.0])
meanwhile = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(SIDE)), max_size=3)
programs = st.lists(st.tuples(st.sampled_from(OWN), SECONDS, meanwhile, st.booleans()), max_size=25)


class Interleaved(Rig):
    """Other threads, and our own, act in the middle of whatever the training thread is doing."""

    def run(self, program, *, with_others):
        self._others, self._turns, self._open = [], False, {}
        self._loader, self._side = self.loop.new_loader_pass(), self.group("side", range(2))
        self.make("main", "side").train()
        for action, seconds, others, self._turns in program:
            self._others = list(others) * with_others
            self._own(action, seconds)
        return self.train().finish()

    def spend(self, seconds):
        others, self._others = self._others, []
        self.now += seconds / 2
        for thread, action in others:
            self.on(thread)._other(thread, action)
            self.on("main")
        if self._turns and seconds:
            self.processor.turn()
        self.now += seconds / 2
        return self

    def _own(self, action, seconds):
        if action == "forward":
            with self.phase("forward", seconds):
                self.all_reduce(seconds)
        elif action == "wait":
            issued = self.issue(blocking=False)
            wait = self.spend(seconds).communication.begin_wait([issued])
            self.spend(seconds).communication.completed(issued)
            self.communication.end_wait(wait)
        elif action == "collect":
            self.recorder.note_collection(self.now, self.spend(seconds).now)
        else:
            {
                "fetch": lambda: self.fetch(self._loader, seconds),
                "backward": lambda: self.backward(seconds, waiting=seconds),
                "reduce": lambda: self.all_reduce(seconds),
                "save": lambda: self.save(seconds),
                "update": lambda: self.backward(0, reduces=True).update(seconds=seconds),
                "idle": lambda: self.spend(seconds),
            }[action]()

    def _other(self, thread, action):
        kind = action.split()[-1]
        if action.startswith("begin"):
            self._open[thread, kind] = (
                self.issue(self._side) if kind == "call" else self.begin_save()
            )
        elif action.startswith("end"):
            if work := self._open.pop((thread, kind), None):
                self.communication.completed(work) if kind == "call" else work.finish(None)
        elif action == "wait":
            self._open[thread, kind] = self.communication.end_wait(self._open.get((thread, kind)))
            self._open[thread, kind] = self.communication.begin_wait()
        elif action == "heartbeat":
            self.all_reduce(group=self._side)
        else:
            self.backward(0)
            if action == "fetch":
                self.fetch(self.loop.new_loader_pass(), 0)
            self.update("side", 0)


@given(programs)
def test_a_steps_parts_add_up_to_its_wall_time_under_any_interleaving(program):
    rig = Interleaved(trace_every=1, stall_timeout=0).run(program, with_others=True)
    lanes = [lane for lane in rig.spans("rank 0") if names.STEP_NUMBER in lane.attributes]
    ends = [lanes[0].start, *(lane.end for lane in lanes)]
    rows = list(zip(*map(rig.column, PARTS), strict=True))
    assert len(rows) == 2 + sum(action == "update" for action, *_ in program)
    for row, since, end in zip(rows, ends, ends[1:], strict=False):
        assert min(row) >= 0
        assert sum(row) == pytest.approx(end - since, abs=1e-4)


@given(programs)
def test_no_other_threads_work_changes_a_figure(program):
    alone, among = (
        Interleaved(trace_every=1, stall_timeout=0).run(program, with_others=others)
        for others in (False, True)
    )
    for name in (*PARTS, "step", "duration", "gap", "exposed", "sequence"):
        assert among.column(name) == pytest.approx(alone.column(name), abs=2e-5), name


@given(programs)
def test_each_second_goes_to_the_activity_that_took_it(program):
    rig = Interleaved(stall_timeout=0).run(program, with_others=True)

    def total(*actions):
        return pytest.approx(sum(s for action, s, *_ in program if action in actions), abs=1e-3)

    assert sum(rig.column("waiting")) == total("forward", "backward", "reduce", "wait")
    assert sum(rig.column("checkpoint")) == total("save")
    assert sum(rig.column("gc")) == total("collect")


def test_a_checkpoint_is_no_waiting_and_its_barrier_is_part_of_it():
    rig = Rig().make("main").train()
    save = rig.begin_save()
    rig.spend(1).all_reduce(2)
    save.finish(None)
    rig.train().finish()
    assert (rig.column("checkpoint"), rig.column("waiting")) == ([0, 3], [0, 0])


def test_another_threads_work_is_shown_with_its_name_and_under_no_phase():
    rig = Rig().make("main")
    with rig.phase("backward", 1):
        rig.on("saver").save(1).all_reduce(1).on("main").all_reduce(1)
    rig.update().finish()
    (lane, *_), (backward,) = rig.spans("rank 0"), rig.spans("backward")
    found = [*rig.spans("checkpoint.save"), *rig.spans("all_reduce")]
    assert [(span.attributes.get("thread.name"), span.parent_id) for span in found] == [
        ("saver", lane.span_id),
        ("saver", lane.span_id),
        (None, backward.span_id),
    ]


@pytest.mark.parametrize("where", ["step", "gap"])
def test_work_that_is_shed_keeps_its_place_in_the_figures(where, monkeypatch):
    monkeypatch.setattr(timeline, "_MOST_OPEN", 64)
    monkeypatch.setattr(timeline, "_KEPT_WHEN_SHEDDING", 8)
    monkeypatch.setattr("torch_otel.process.steps.activities._MOST_SPANS", 64)
    rig = Rig().make("main").train()
    if where == "step":
        rig.backward(0)
    for call in range(2000):
        rig.spend(0.002).all_reduce(0.001)
        if call % 50 == 0:
            rig.turn()
            assert len(rig.processor.state.timeline._ledger.activities["waiting"]) < 300
    rig.loop.evaluation_ended()
    assert rig.train().finish().column("waiting") == pytest.approx([0, 2])


def test_the_runs_totals_cover_every_step_and_every_pause():
    rig = Rig(trace_first=0, trace_every=0).make("main")
    loader = rig.loop.new_loader_pass()
    for step in range(300):
        rig.fetch(loader, 0.1).backward(0.3).update(seconds=0.1).spend(10 * (step == 7)).turn()
    totals = rig.finish().spans("rank.exit")[0].attributes
    assert totals["pytorch.run.items.samples"] == 1200
    assert totals["pytorch.run.duration"] == pytest.approx(160)
