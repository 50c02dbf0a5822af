"""The step machine, driven directly."""

import pytest
from msgspec import Struct

from tests.support.rig import Rig
from torch_otel.capture.steps.machine import State
from torch_otel.model import records, sites


def bounds(rig):
    return [
        (step.number, round(step.start - 1000, 6), round(step.end - 1000, 6), step.extends)
        for step in rig.ended_steps()
    ]


def test_a_step_runs_from_its_data_wait_to_its_optimizers_end():
    rig = Rig().make("main")
    machine, loader, states = rig.machines["main"], rig.loop.new_loader_pass(), []
    for _ in range(2):
        rig.spend(1).fetch(loader, 2)
        states.append(machine.state)
        rig.spend(3).backward(4)
        states.append(machine.state)
        rig.update(seconds=5)
    assert states == [State.BETWEEN, State.DETECTED] * 2
    assert bounds(rig) == [(0, 1, 15, False), (1, 16, 30, False)]


def samples_by_step(fetches_by_step):
    """Another thread fetches this many batches of four samples before each step."""
    rig = Rig().make("main")
    loader = rig.loop.new_loader_pass()
    for fetches in fetches_by_step:
        for _ in range(fetches):
            rig.on("prefetcher").fetch(loader)
        rig.on("main").train()
    return [step.inferred_samples for step in rig.ended_steps()]


@pytest.mark.parametrize("fetches", [[3, 0, 2, 1, 1], [1, 3, 1, 0, 0], [2, 1, 0, 4, 0, 1]], ids=str)
def test_a_prefetching_thread_that_catches_up_adds_no_samples_to_a_step(fetches):
    assert samples_by_step(fetches) == [4] * len(fetches)


def test_two_prefetched_batches_in_every_step_are_both_counted():
    samples = samples_by_step([2] * 10)
    assert (sum(samples), samples[-5:]) == (80, [8] * 5)


def test_all_on_the_tape_is_immutable_and_work_names_its_thread():
    entries = Rig().make("main").train().on("saver").save(1).all_reduce().recorder.tape.entries
    assert all(each.__struct_config__.frozen for each in entries if isinstance(each, Struct))
    work = (sites.CallSite, sites.WorkSite, sites.SpentSite, records.StepEnded)
    threads = [each.thread.name for each in entries if type(each) in work]
    assert threads == ["main"] * 8 + ["saver"] * 3


def test_a_declared_step_outranks_detection_and_an_explicit_one_outranks_that():
    rig = Rig().make("main")
    framework = rig.loop.declare_step()
    rig.train(2)
    assert (rig.machines["main"].state, rig.loop.declare_step()) == (State.DECLARED, None)
    explicit = rig.loop.declare_step(explicit=True)
    rig.spend(1)
    explicit.end()
    framework.end()
    rig.train(2)
    assert bounds(rig) == [(0, 0, 1.18, False)]


def test_with_no_optimizer_a_step_is_a_batch_up_to_the_next_fetch():
    rig = Rig(world_size=1)
    loader = rig.loop.new_loader_pass()
    for _ in range(3):
        rig.fetch(loader, 1).spend(1).backward(1).spend(1).backward(1).spend(2)
        assert rig.machines["main"].state is State.UPDATING
    rig.fetch(loader, 0, error=StopIteration()).finish()
    assert (rig.column("step"), rig.column("duration")) == ([0, 1, 2], [7, 7, 7])
    assert rig.spans("rank.exit")[0].attributes["pytorch.run.items.samples"] == 12
    assert rig.spans("epoch")[0].attributes["pytorch.epoch.steps"] == 3


def test_with_no_optimizer_and_no_loader_each_backward_pass_is_a_step():
    rig = Rig(world_size=1)
    for _ in range(3):
        rig.spend(1).backward(2)
    assert bounds(rig) == [(0, 0, 3, False), (1, 3, 6, False), (2, 6, 9, False)]


def test_a_loop_that_overfits_one_batch_by_hand_still_gets_steps():
    rig = Rig(world_size=1)
    rig.fetch(rig.loop.new_loader_pass())
    for _ in range(100):
        rig.backward()
    assert rig.ended_steps()[-1].number > 30


@pytest.mark.parametrize("optimizer", ["none", "dropped", "never steps", "another thread's"])
def test_whatever_became_of_the_optimizer_state_stays_bounded_and_steps_come(optimizer):
    rig = Rig(world_size=1, trace_first=0, trace_every=0)
    if optimizer != "none":
        rig.make("unused")
    if optimizer == "dropped":
        rig.train(1, "unused").loop.optimizer_gone("unused")
    if optimizer == "another thread's":
        rig.backward().on("side").train(1, "unused").on("main")
    for _ in range(3):
        loader = rig.loop.new_loader_pass()
        for _ in range(500):
            rig.fetch(loader).backward()
        rig.fetch(loader, error=StopIteration()).turn()
    assert len(rig.machines["main"].open.used) + len(rig.processor.state.timeline.open) < 10
    assert rig.threads.numbering.number >= (400 if optimizer == "never steps" else 1500)


def test_a_phase_with_any_name_keeps_every_step_and_counts_as_other():
    rig = Rig().make("main")
    for name in ("reward", "stall", "x" * 300):
        with rig.phase("forward", 1):
            pass
        with rig.phase(name, 2):
            pass
        rig.backward(3).update(seconds=0)
    rig.finish()
    assert [rig.column(part) for part in ("forward", "other", "backward")] == [
        [1] * 3,
        [2] * 3,
        [3] * 3,
    ]
    assert len(rig.spans("reward")) == 1


def test_items_from_a_helper_thread_go_to_the_step_under_way():
    rig = Rig().make("main").train().backward()
    for _ in range(100):
        rig.on("tokenizer").loop.add_items({"tokens": 1})
    lanes = rig.on("main").update().finish().spans("rank 0")
    steps = [lane.attributes for lane in lanes if "pytorch.step.number" in lane.attributes]
    assert [step.get("pytorch.step.items.tokens") for step in steps] == [None, 100]


def test_a_second_model_takes_none_of_the_first_ones_batches_or_items():
    rig = Rig().make("main", "side")
    mine, theirs = rig.loop.new_loader_pass(), rig.loop.new_loader_pass()
    for _ in range(3):
        rig.on("main").fetch(mine, samples=4).on("side").fetch(theirs, samples=100)
        rig.on("main").backward().on("side").backward().loop.add_items({"samples": 7})
        rig.update("side").on("main").update()
    assert [(step.inferred_samples, step.items) for step in rig.ended_steps()] == [(4, {})] * 3


def test_a_stage_that_receives_before_it_fetches_begins_its_step_there():
    rig = Rig().make("main")
    loader = rig.loop.new_loader_pass()
    for _ in range(3):
        receive = rig.communication.issue(
            records.Request("recv", 4, peer=1), rig.world, blocking=True
        )
        rig.spend(5).communication.completed(receive)
        rig.fetch(loader, 0.0).train(reduces=False)
    assert [round(step.end - step.start, 2) for step in rig.ended_steps()] == [5.09] * 3
