"""Whatever one rank does alone, its steps keep the numbers that its peers give them."""

import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rig import Rig
from torch_otel.capture.steps.segments import Segments
from torch_otel.capture.system import memory

ALONE = {
    "a second optimizer": lambda rig: rig.update("own"),
    "a probe trained once": lambda rig: rig.train(1, "own", reduces=False),
    "a probe trained often": lambda rig: rig.train(5, "own", reduces=False),
    "a new probe": lambda rig: rig.make("new").train(3, "new", reduces=False),
    "a probe that is then dropped": lambda rig: (
        rig.make("brief").train(2, "brief", reduces=False).loop.optimizer_gone("brief")
    ),
    "the main optimizer again": lambda rig: rig.update("main").update("main"),
    "a model on a thread": lambda rig: rig.on("side").train(3, "own", reduces=False).on("main"),
    "a group of one": lambda rig: (
        rig.backward().all_reduce(group=rig.group("1", [0])).update("own")
    ),
}


def job(between, steps=6):
    rig = Rig().make("main", "own")
    for step in range(steps):
        rig.train().turn()
        for action in between.get(step, ()):
            ALONE[action](rig)
    return rig.finish()


@pytest.mark.parametrize("action", ALONE)
def test_what_one_rank_trains_alone_adds_no_step(action):
    assert job({0: [action], 2: [action] * 2}).anchors() == {step: step + 1 for step in range(6)}


@given(st.dictionaries(st.integers(0, 5), st.lists(st.sampled_from(sorted(ALONE)), max_size=4)))
def test_nor_does_any_mixture_of_those(between):
    assert job(between).anchors() == job({}).anchors()


@pytest.mark.parametrize("warm_up", [1, 2, 10])
@pytest.mark.parametrize("made_first", [True, False])
def test_a_warm_up_before_the_first_shared_step_is_taken_back(warm_up, made_first):
    rig = Rig().make("own", *["main"] * made_first).train(warm_up, "own", reduces=False)
    rig.turn(after=0 if made_first and warm_up == 1 else 10)
    if not made_first:
        rig.make("main")
    assert rig.train(3).finish().anchors() == {0: 1, 1: 2, 2: 3}


def test_steps_that_never_communicate_count_and_are_not_held_for_long():
    rig = Rig().make("main").train(40, reduces=False).turn()
    assert len(rig.spans("step")) == 20


def test_local_sgd_counts_the_steps_between_its_collectives():
    rig = Rig().make("main")
    for step in range(8):
        rig.train(reduces=step % 4 == 0)
    assert rig.finish().column("step") == list(range(8))


def test_two_optimizers_that_both_communicate_are_one_step_whatever_is_made_in_between():
    rig = Rig().make("critic", "generator")
    for step in range(3):
        rig.train(1, "critic").make(f"own {step}").train(1, "generator")
    assert rig.finish().anchors() == {0: 2, 1: 4, 2: 6}


def test_an_optimizer_that_replaces_another_goes_on_counting():
    rig = Rig().make("first").train(2, "first").make("second").train(2, "second")
    assert rig.finish().column("step") == [0, 1, 2, 3]


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_main_thread_takes_over_from_a_model_that_began_sooner(world_size):
    rig = Rig(world_size).make("main", "side")
    for _ in range(3):
        rig.on("side").train(4, "side", reduces=False).turn().on("main").train().turn()
    assert rig.finish().column("step") == [0, 1, 2]
    assert len(rig.spans("backward")) == 3


def test_a_thread_that_communicates_outranks_a_main_thread_that_does_not():
    rig = Rig().make("main", "own")
    for _ in range(3):
        rig.on("main").train(2, "own", reduces=False).on("trainer").train()
    assert rig.finish().anchors() == {0: 1, 1: 2, 2: 3}


def test_threads_that_take_turns_at_one_model_share_the_count():
    rig = Rig(world_size=1).make("main")
    for step in range(6):
        rig.on(f"pool {step % 2}").train()
    steps = rig.ended_steps()
    assert [step.number for step in steps] == list(range(6))
    assert all(later.start >= earlier.end for earlier, later in itertools.pairwise(steps))


@pytest.mark.parametrize("how", ["its thread ended", "its optimizer is gone"])
def test_another_thread_goes_on_from_a_driver_that_has_finished(how):
    rig = Rig().make("first", "second")
    if how == "its thread ended":
        rig.on("one").train(2, "first").end_thread("one")
    else:
        rig.train(2, "first").loop.optimizer_gone("first")
    assert rig.on("two").make("third").train(2, "third").finish().column("step") == [0, 1, 2, 3]


@pytest.mark.parametrize("every", [2, 3])
@pytest.mark.parametrize("world_size", [1, 2])
def test_an_optimizer_that_now_and_then_steps_before_the_main_one_loses_no_step(every, world_size):
    rig = Rig(world_size).make("main", "occasional")
    for step in range(12):
        rig.backward(reduces=world_size > 1)
        if step % every == every - 1:
            rig.update("occasional")
        rig.update("main")
    rig.finish()
    assert rig.column("step") == list(range(12))
    assert rig.column("backward")[-8:] == pytest.approx([0.05] * 8)


@pytest.mark.parametrize("trial", ["no optimizer yet", "an optimizer that waits", "one step"])
def test_a_thread_takes_over_from_a_main_thread_that_only_tried_the_model_out(trial):
    rig = Rig(world_size=1)
    if trial != "no optimizer yet":
        rig.make("first")
    rig.backward()
    if trial == "one step":
        rig.update("first")
    if trial != "no optimizer yet":
        rig.spend(5)
    rig.on("trainer").make("second").train(5, "second", reduces=False)
    assert [step.thread.name for step in rig.ended_steps()].count("trainer") == 5


def test_a_takeover_waits_until_the_step_that_is_closing_has_been_counted(monkeypatch):
    rig = Rig()
    main = threading.Thread(target=rig.machines["main"].enter, args=("forward",))

    def lets_the_main_thread_run(device):
        main.start()
        main.join(0.05)
        return {}

    monkeypatch.setattr(memory, "attributes", lets_the_main_thread_run)
    rig.on("side").make("probe").train(optimizer="probe", reduces=False)
    main.join()
    assert (rig.threads.numbering.thread.name, rig.threads.numbering.number) == ("main", 0)


def short_lived_models(rig):
    """A thread's work, which pauses wherever another thread could run."""
    for number in itertools.count():
        yield rig.make(model := f"side {number}")
        for _ in range(2):
            with rig.phase("backward", 0.001):
                yield
            yield rig.update(model, 0.001)
        yield rig.loop.optimizer_gone(model)


def ddp_steps(rig, first_wait):
    for wait in (first_wait, 0.01, 0.01):
        with rig.phase("forward", 0.03):
            yield
        yield
        with rig.phase("backward", 0.05):
            call = rig.issue()
            yield rig.spend(wait)
            rig.communication.completed(call)
            yield
        yield
        yield rig.update()


@pytest.mark.parametrize("first_wait", [0.01, 10])
@pytest.mark.parametrize("world_size", [1, 2])
@given(turns=st.lists(st.integers(0, 9), min_size=18, max_size=18))
def test_however_a_second_trainer_interleaves_each_call_is_in_its_step(
    world_size, first_wait, turns
):
    rig = Rig(world_size).make("main")
    side, main = short_lived_models(rig), ddp_steps(rig, first_wait)
    for count in turns:
        rig.on("side")
        list(itertools.islice(side, count))
        rig.on("main").turn()
        next(main)
    assert rig.finish().column("step") == [0, 1, 2]
    calls = [call.attributes for call in rig.spans("all_reduce")]
    assert [call.get("pytorch.step.number") for call in calls] == [0, 1, 2]
    assert len(rig.spans("forward")) == len(rig.spans("backward")) == 3


def test_a_thread_that_takes_over_keeps_what_it_did_during_the_withdrawn_steps():
    rig = Rig().make("main", "side").on("side").train(1, "side", reduces=False)
    rig.on("trainer").backward(reduces=True).on("side").train(2, "side", reduces=False)
    assert rig.on("trainer").update().train(2).finish().anchors() == {0: 1, 1: 2, 2: 3}


@pytest.mark.parametrize(
    ("order", "segments"),
    [
        ("aaabbbccc", [3, 6]),
        ("abababab", []),
        ("aaaaabaaaaab", []),
        ("abababcdcdcd", [6]),
        ("aaaAAA", []),
        ("aaabbbaaa", [3, 6]),
    ],
)
def test_a_segment_begins_where_another_model_takes_over(order, segments):
    """A letter is an optimizer's step. A capital has that model's parameters, and more."""
    found = []
    tracker = Segments(found.append)
    for key in order:
        tracker.models[key] = frozenset({ord(key), ord(key.lower())})
    for number, key in enumerate(order):
        tracker.stepped(number, [key])
    assert [each.number for each in found] == segments


@pytest.mark.parametrize("has_loader", [True, False])
def test_models_whose_optimizers_were_made_up_front_lose_no_step(has_loader):
    rig = Rig(world_size=1).make("a", "b", "c")
    for optimizer in "abc":
        loader = rig.loop.new_loader_pass()
        for _ in range(10):
            (rig.fetch(loader) if has_loader else rig).backward().update(optimizer)
    assert rig.finish().column("step") == list(range(30))
