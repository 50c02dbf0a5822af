"""Calls in a row are summed in bulk. Nothing that comes out may show that."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rig import Rig
from torch_otel.model import names
from torch_otel.process.work import Burst

ACTIONS = st.lists(st.sampled_from(["calls", "other_group", "train", "save", "turn"]), max_size=25)


def outcome(actions):
    rig = Rig(trace_first=2, trace_every=3, stall_timeout=20).make("main")
    other = rig.group("1", range(2))
    for action in actions:
        if action in ("calls", "other_group"):
            for seconds in (0.001, 0.004, 0.002):
                rig.spend(0.001).all_reduce(seconds, other if action == "other_group" else None)
        else:
            {"train": rig.train, "save": lambda: rig.save(0.5), "turn": lambda: rig.turn(3)}[
                action
            ]()
    rig.issue()
    rig.turn(30).finish()
    unstable = names.STACK, names.RUN_CPU_QUEUED, names.STALL_CPU, names.MEMORY, names.TRAIL
    unstable += (names.RUN_MEMORY,)  # the test's own process
    return [
        (
            s.name,
            s.start,
            s.end,
            {k: v for k, v in s.attributes.items() if not k.startswith(unstable)},
        )
        for s in rig.processor.traces.outbox
    ]


@given(ACTIONS)
def test_spans_rows_totals_and_stalls_are_those_of_single_calls(actions):
    in_bulk = outcome(actions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Burst, "at", lambda tape, start: None)
        assert outcome(actions) == in_bulk


def test_an_untraced_step_builds_no_object_for_each_call():
    rig = Rig(trace_first=0, trace_every=0).make("main").train()
    with rig.phase("backward"):
        for _ in range(100):
            rig.all_reduce(0.001)
    rig.update().turn()
    assert len(rig.processor.state.timeline.held[-1].work) < 10
    assert rig.finish().column("waiting")[1] == pytest.approx(0.1)
