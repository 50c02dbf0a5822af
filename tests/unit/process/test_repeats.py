"""Steps that repeat are summed straight from the tape. Nothing that comes out may show that."""

import contextlib
import gc
import itertools
import json
import random
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.rig import Rig
from torch_otel.model import names, records, step_table
from torch_otel.process import repeats, work
from torch_otel.process.accounts import Accounts
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.steps.stack_samples import Sample

USUAL = ["calls", "other_group", "buckets", "in_the_gap", "accumulates", "send", "forward"]
USUAL += ["waits_a_step_late"]
RARE = ["slow", "save", "items", "gc", "skip", "fails", "heartbeat", "new_epoch", "pause", *USUAL]
loops = st.tuples(
    st.sets(st.sampled_from(USUAL)),
    st.dictionaries(st.integers(0, 59), st.sampled_from(RARE), max_size=6),
    st.integers(1, 12),
    st.booleans(),
)
OF_THIS_PROCESS = (
    names.STACK,
    names.STALL_CPU,
    names.MEMORY,
    names.RUN_MEMORY,
    names.RUN_CPU_QUEUED,
)


class Stream:
    """A device with one stream, on the rig's clock."""

    def __init__(self, rig):
        self.rig, self.free_at = rig, 0.0

    def run(self, seconds):
        self.free_at = max(self.free_at, self.rig.now) + seconds

    def record(self, event, index, stream):
        event.time = max(self.free_at, self.rig.now)

    def has_passed(self, event):
        return event.time <= self.rig.now

    def seconds_between(self, passed, other):
        return other.time - passed.time if self.has_passed(other) else None

    def is_busy(self, *stream):
        return self.free_at > self.rig.now

    def memory(self, index):
        return records.Memory({}, {})

    event = SimpleNamespace
    current = current_stream = default_stream = staticmethod(lambda *index: 0)
    has_context = staticmethod(lambda index: True)
    capturing = adopt = staticmethod(lambda *index: False)
    selected = staticmethod(contextlib.nullcontext)


class Training(Rig):
    def __init__(self, usual, rare, steps_a_turn, on_device):
        super().__init__(trace_first=2, trace_every=17, stall_timeout=20, device_timing_every=7)
        self.noise, self.other = random.Random(0), self.group("1", range(4))
        self.loader, self.stream = self.make("main").loop.new_loader_pass(), None
        self.pending = None
        self.recorder.identity = self.recorder.identity._replace(launched=1)
        if on_device:
            self.stream = self.recorder.device.device = Stream(self)
        for step in range(60):
            self.step(usual ^ {rare.get(step)})
            if step % steps_a_turn == 0:
                self.turn()

    def work(self, seconds=0.002):
        if self.stream:
            self.stream.run(seconds * self.noise.uniform(0.5, 1.5))
        return self.spend(seconds * self.noise.uniform(0.5, 1.5))

    def call(self, group, name="all_reduce", *, blocking=True, error=None, origin="other"):
        request = records.Request(name, 8, peer=1, origin=origin, on_device=bool(self.stream))
        issued = self.work().communication.issue(request, group, blocking=blocking, device=0)
        if error:
            self.work().communication.completed(issued, error)
        elif self.stream:
            self.work().communication.launched_on_device(issued)
        elif blocking:
            self.work().communication.completed(issued)
        return issued

    def step(self, doing):
        if "new_epoch" in doing:
            self.fetch(self.loader, error=StopIteration())
            self.loader = self.loop.new_loader_pass()
        for _ in range(1 + ("accumulates" in doing) + ("skip" in doing)):
            self.work().fetch(self.loader, self.noise.uniform(0.001, 0.01))
        for _ in range(1 + ("accumulates" in doing)):
            self.passes(doing)
        self.work().update(seconds=self.noise.uniform(0.001, 0.01))
        if "items" in doing:
            self.loop.add_items({"tokens": 5})
        if "in_the_gap" in doing:
            self.call(self.world)
        if "save" in doing:
            self.save(0.5)
        if "pause" in doing:
            self.spend(1.5).processor.was_suspended(1.5)

    def passes(self, doing):
        with self.phase("forward") if "forward" in doing else contextlib.nullcontext():
            self.work(0.5 if "slow" in doing else 0.002)
            sample = Sample(self.now, 0.1, 1, *[records.Place("a.py", 1, "f")] * 2)
            self.processor.stack_samples._waiting.append(sample)
            for _ in range(3 * ("calls" in doing)):
                self.call(self.world)
            if "gc" in doing:
                start = self.work().now
                self.recorder.note_collection(start, self.work().now)
            self.work()
        with self.work().phase("backward"):
            self.call(self.world, error=RuntimeError() if "fails" in doing else None)
            if "other_group" in doing:
                self.call(self.other, "all_gather")
            if "send" in doing:
                self.call(self.world, "send")
            if "heartbeat" in doing:
                self.on("side").all_reduce(0.001, self.other).on("main")
            if "waits_a_step_late" in doing and self.stream:
                self.wait_for_pending(RuntimeError() if "fails" in doing else None)
                self.pending = self.call(self.world, blocking=False)
            if "buckets" in doing:
                buckets = [self.call(self.world, blocking=False, origin="ddp") for _ in range(2)]
                wait = self.work().communication.begin_wait(buckets)
                for bucket in () if self.stream else self.noise.sample(buckets, 2):
                    self.work().communication.completed(bucket)
                self.work().communication.end_wait(wait)
            self.work()

    def wait_for_pending(self, error=None, seconds=0.002):
        if self.pending:
            wait = self.work().communication.begin_wait([self.pending])
            self.stream.run(seconds)
            self.work().communication.end_wait(wait, error)

    def outcome(self):
        """After a hang."""
        self.spend(1).recorder.device.read()
        self.issue()
        self.turn(30).turn(3).finish()
        (stall,), (end,) = self.spans(names.STALL), self.spans(names.RANK_EXIT)
        found = {name: self.column(name) for name in (*step_table.COLUMNS, "group", "sequence")}
        del found["queued"]
        for span in (stall, end):
            for name, value in span.attributes.items():
                if not name.startswith((*OF_THIS_PROCESS, names.STEP_BLOCKS)):
                    found[span.name, name] = value
        found["traced"] = [(s.name, s.start, s.end) for s in self.spans(names.STEP)]
        found["lanes"] = [s.attributes.get(names.STEP_NUMBER) for s in self.spans("rank 0")]
        found["lanes"] = [number for number in found["lanes"] if number is not None]
        found["epochs"] = [span.attributes for span in self.spans(names.EPOCH)]
        totals = self.processor.totals
        for metric, values, labels in totals.take_histogram_values():
            found[metric.name, str(labels)] = sorted(values)
        for metric, value, labels in totals.points(self.now):
            found[metric.name, str(labels)] = value
        return {key: list(flat(value)) for key, value in found.items()}


def flat(value):
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        value = sorted(value.items())
    if isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(map(flat, value))
    else:
        yield value


@given(loops)
@example(
    ({"buckets", "forward"}, {30: "other_group", 40: "other_group", 50: "other_group"}, 9, False)
)
@example(({"calls", "in_the_gap"}, {25: "gc", 26: "gc", 44: "slow"}, 5, True))
@example(({"waits_a_step_late"}, {40: "fails"}, 3, True))
@settings(max_examples=60)
def test_rows_totals_traces_and_stalls_are_those_of_steps_taken_one_by_one(loop):
    with pytest.MonkeyPatch.context() as patch:
        # The two write a step in different turns, and this clock doesn't drift between them.
        patch.setattr("torch_otel.capture.device.alignment._GREATEST_DRIFT", 0.0)
        in_bulk = Training(*loop).outcome()
        patch.setattr(Accounts, "sums", lambda self, entries: False)
        one_by_one = Training(*loop).outcome()
    assert in_bulk.keys() == one_by_one.keys()
    for key, values in one_by_one.items():
        assert in_bulk[key] == pytest.approx(values, abs=2e-5), key


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("usual", [*USUAL, "gc"])
def test_most_steps_of_a_loop_never_become_objects(usual, on_device, monkeypatch):
    training, one_by_one, add = Training({usual}, {}, 10, on_device), [], Accounts.add
    monkeypatch.setattr(Accounts, "add", lambda *given: (one_by_one.append(1), add(*given)))
    monkeypatch.setattr(training.processor.traces, "_intervals", 2)  # past those that are traced
    for step in range(100):
        training.step({usual})
        if step % 10 == 0:
            training.turn()
    assert len(one_by_one) < 35
    training.spend(1).recorder.device.read()  # as an exit waits for the device
    assert training.finish().column("step") == list(range(160))


def test_a_summed_step_builds_no_object_for_each_call(monkeypatch):
    rig, made, make = Rig(trace_first=0, trace_every=0).make("main"), [], work.Collective.of
    for step in range(40):
        if step == 20:
            monkeypatch.setattr(
                work.Collective, "of", lambda *given: made.append(1) or make(*given)
            )
        with rig.spend(0.001).phase("backward"):
            for _ in range(1000):
                rig.spend(0.00001).all_reduce(0.00001)
        rig.update()
        if step % 10 == 9:
            rig.turn()
    assert 0 < len(made) < 200
    assert rig.finish().column("waiting") == pytest.approx([0.01] * 40)


def test_the_shapes_of_past_epochs_do_not_pile_up():
    def alive():
        gc.collect()
        return sum(type(each) is repeats.Shape for each in gc.get_objects())

    training, before = Training(set(), {}, 10, on_device=False), alive()
    for _ in range(400):
        for doing in ({"new_epoch"}, *[set()] * 5):
            training.step(doing)
        training.turn()
    assert 0 < alive() - before <= 256
    assert training.finish().column("step") == list(range(60 + 400 * 6))


def test_a_hang_is_in_the_call_of_a_summed_step_that_a_later_step_waits_for():
    training = Training({"waits_a_step_late"}, {}, 10, on_device=True)
    training.stream.adopt = lambda index: True
    with training.spend(1).phase("backward"):
        training.wait_for_pending(seconds=1e9)
    training.processor._watchdog._ask_device = lambda: training.recorder.device.probe() or True
    (stall,) = training.turn(3).turn(30).turn(1).spans(names.STALL)
    first, *_ = map(json.loads, stall.attributes[names.STALL_IN_FLIGHT])
    assert stall.attributes[names.STALL_DEVICE] == "waiting"
    assert first["sequence"] == training.pending.sequence


def test_placing_a_step_reads_only_its_own_marks():
    class Noting(list):
        def __getitem__(self, at):
            lengths.append(len(found) if type(found := super().__getitem__(at)) is list else 1)
            return found

    device, lengths = DeviceTimes(), []
    device.add(records.Reached([(time, time + 0.5) for time in range(1, 1000)], [], 0.0))
    device._device = Noting(device._device)
    assert device.place_all([0.0, 900, 901])[1:] == [900.5, 901.5]
    assert max(lengths) == 2
