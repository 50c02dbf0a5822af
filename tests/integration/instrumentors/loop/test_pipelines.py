import json
from collections import Counter

import pytest

from tests.support import gpu
from tests.support.launching import Job

SCHEDULES = {
    "gpipe": ("ScheduleGPipe", [[0], [1]]),
    "one_f_one_b": ("Schedule1F1B", [[0], [1]]),
    "interleaved": ("ScheduleInterleaved1F1B", [[0, 2], [1, 3]]),
    "looped": ("ScheduleLoopedBFS", [[0, 2], [1, 3]]),
    "zero_bubble": ("ScheduleInterleavedZeroBubble", [[0, 2], [1, 3]]),
    "zero_bubble_v": ("ScheduleZBVZeroBubble", [[0, 3], [1, 2]]),
    "with_ddp": ("ScheduleGPipe", [[0], [1]]),
}
LOOPS = ["with_fsdp", "no_optimizer", "prefetching", "one_loader", "declared", "evaluating"]
SCHEDULES |= dict.fromkeys(LOOPS, SCHEDULES["one_f_one_b"])


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("pipelines"))
    return job.ranks("pipeline_scenarios.py", "cpu", launcher=False).wait()


@pytest.fixture(params=SCHEDULES)
def name(request, scenarios):
    if scenarios.results(f"{request.param}.bare") == [None, None]:
        pytest.skip("this torch can't run it")
    return request.param


def assert_a_phase_for_each_microbatch(telemetry, name):
    for rank, stages in enumerate(SCHEDULES[name][1]):
        assert telemetry.step_values("step.number", rank) == [0, 1, 2]
        for lane in telemetry.steps(rank):
            passes = Counter(
                (s.name, s["pipeline.stage"], s["pipeline.microbatch"], s.get("pipeline.gradients"))
                for s in telemetry.children(lane)
                if s.name in ("forward", "backward")
            )
            for stage, number in ((stage, number) for stage in stages for number in range(4)):
                split = "zero_bubble" in name and ("backward", stage, number, None) not in passes
                assert passes.pop(("forward", stage, number, None)) == 1
                for gradients in ("inputs", "weights") if split else (None,):
                    assert passes.pop(("backward", stage, number, gradients)) == 1
            assert not passes


def test_the_losses_are_those_of_a_bare_run(scenarios, name):
    assert scenarios.results(name) == scenarios.results(f"{name}.bare") != []


def test_each_microbatch_and_stage_has_one_forward_and_one_backward(scenarios, name):
    scenarios.read(name).assert_whole()
    assert_a_phase_for_each_microbatch(scenarios.read(name), name)


def test_a_step_describes_its_schedule_and_counts_its_batch_once(scenarios, name):
    schedule, placement = SCHEDULES[name]
    for rank, stages in enumerate(placement):
        samples = None if (name, rank) == ("one_loader", 1) else 16
        for lane in scenarios.read(name).steps(rank):
            assert (lane["pipeline.schedule"], lane["pipeline.microbatches"]) == (schedule, 4)
            assert lane["pipeline.local_stages"] == stages
            assert lane["pipeline.stages"] == 2 * len(stages)
            assert lane["pipeline.parameters"] == 72 * len(stages)
            assert lane.get("step.items.samples") == samples


def test_only_the_first_stage_counts_items_for_the_job(scenarios, name):
    (point,) = scenarios.read(name).metric("pytorch.job.items")
    assert (point.attributes["pytorch.rank"], point.value) == (0, 48)


def test_zero_bubble_splits_backward(scenarios):
    spans = scenarios.read("zero_bubble").named("backward")
    assert {"inputs", "weights"} <= {span.get("pipeline.gradients") for span in spans}


def test_the_loss_is_part_of_the_last_stages_forward(scenarios, name):
    last = max(map(max, SCHEDULES[name][1]))
    spans = scenarios.read(name).named("forward", **{"pipeline.stage": last})
    assert min(span.seconds for span in spans) >= 0.01


def test_transfers_are_in_the_pipeline_group_and_in_no_microbatch(scenarios, name):
    telemetry = scenarios.read(name)
    transfers = [s for s in telemetry.collectives(step=1) if s.name in ("send", "recv")]
    assert {span["group_role"] for span in transfers} == {"pipeline"}
    assert {telemetry.parent(span).name for span in transfers} == {"rank 0", "rank 1"}
    groups = map(json.loads, telemetry.steps()[-1]["run.groups"])
    assert {"group": "0", "ranks": "0,1", "role": "pipeline", "source": "pipelining"} in groups


@pytest.mark.parametrize("name", ["evaluating"], indirect=True)
def test_eval_is_evaluation_between_steps(scenarios, name):
    telemetry = scenarios.read(name)
    assert (
        telemetry.steps(1)[1]["step.gap.duration"] >= telemetry.column("evaluation", 1)[1] >= 0.08
    )


def test_a_device_times_each_microbatch(job):
    names = ["one_f_one_b", "zero_bubble"]
    job.ranks("pipeline_scenarios.py", "cuda", *names, launcher=False, **gpu.simulated()).wait()
    for name in names:
        telemetry = job.read(name)
        # The simulator computes nothing, so its losses are whatever the memory held.
        assert list(map(len, job.results(name))) == list(map(len, job.results(f"{name}.bare")))
        assert_a_phase_for_each_microbatch(telemetry, name)
        assert {span["step.timing"] for span in telemetry.named("backward")} == {"device"}
        assert not any(span.get("thread.name") for span in telemetry.spans)
