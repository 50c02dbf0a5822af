import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, TraceIdRatioBased

from tests.support.rig import Rig


def traced(rig):
    lanes = rig.finish().spans("rank 0")
    return [n for lane in lanes if (n := lane.attributes.get("pytorch.step.number")) is not None]


@pytest.mark.parametrize(
    ("first", "every", "numbers"), [(2, 5, [0, 1, 5, 10]), (0, 0, []), (1, 1, list(range(12)))]
)
def test_the_schedule_follows_the_settings_and_every_step_keeps_its_figures(first, every, numbers):
    rig = Rig(trace_first=first, trace_every=every).make("main").train(12)
    assert (traced(rig), rig.column("step")) == (numbers, list(range(12)))


def test_slow_steps_are_traced_five_at_once_and_then_one_each_thirty_seconds():
    rig = Rig(trace_first=0, trace_every=0).make("main").train(10)
    for pause in [0] * 7 + [0, 0]:
        rig.spend(pause).train(waiting=1).train(3).turn()
    rig.spend(30).loop.evaluation_ended()
    rig.train(waiting=1).train(3).train(waiting=1)
    assert traced(rig) == [10, 14, 18, 22, 26, 46]


def test_failed_steps_are_traced_twenty_at_once():
    rig = Rig(trace_first=0, trace_every=0)
    for _ in range(30):
        rig.loop.declare_step(explicit=True).end(ValueError())
    assert traced(rig) == list(range(20))


def test_every_rank_and_every_part_of_a_large_job_samples_the_same_steps():
    def steps_of(rank):
        rig = Rig(256, TraceIdRatioBased(0.3), trace_every=1)
        rig.recorder.identity = rig.recorder.identity._replace(rank=rank)
        return [n for n in range(200) if rig.processor.sampling.is_scheduled(n)]

    assert steps_of(0) == steps_of(1) == steps_of(255)
    assert 30 < len(steps_of(0)) < 90


def test_a_sampler_that_is_off_passes_over_slow_steps_too():
    assert traced(Rig(sampler=ALWAYS_OFF).make("main").train(10).train(waiting=5)) == []
