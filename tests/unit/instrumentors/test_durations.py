"""Real loops in this process, on a clock that only the loop moves."""

import gc
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import torch_otel
from tests.support.launching import eventually
from tests.support.loops import loader, one_ahead, train
from torch_otel.process.metrics.meters import Meters

PAUSE = 0.25


def exactly(seconds):
    return pytest.approx(seconds, abs=0.001)


def evaluate_under_no_grad(recording, model):
    with torch.no_grad():
        for batch in loader(50, 25):
            model(batch)
            recording.spend(PAUSE / 2)


def evaluate_in_eval_mode(recording, model):
    model.eval()
    for batch in loader(50, 25):
        model(batch)
    recording.spend(PAUSE)
    model.train()


def test_each_phase_has_its_own_time(record):
    recording, model = record(), nn.Linear(4, 1)
    model.register_forward_hook(lambda *_: recording.spend(0.02))
    model.weight.register_hook(lambda _: recording.spend(0.04))

    class Slow(torch.optim.SGD):
        def step(self):
            recording.spend(0.08)

    def collate(samples):
        recording.spend(0.01)
        return torch.stack(samples)

    optimizer = Slow(model.parameters())
    for batch in DataLoader(torch.ones(3, 4), collate_fn=collate):
        model(batch).sum().backward()
        optimizer.step()
    telemetry = recording.finish()
    phases = telemetry.children(telemetry.steps()[1])
    assert [phase.seconds for phase in phases] == exactly([0.01, 0.02, 0.04, 0.08])
    assert telemetry.total("pytorch.training.time", activity="compute") == exactly(3 * 0.14)


@pytest.mark.parametrize("feed", [iter, one_ahead])
@pytest.mark.parametrize("evaluate", [evaluate_under_no_grad, evaluate_in_eval_mode])
def test_evaluation_inflates_neither_step_time_nor_items(record, evaluate, feed):
    recording = record()
    train(feed(loader()), between=lambda model: evaluate(recording, model))
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.samples") == [4, 4, 2]
    for lane in telemetry.steps()[1:]:
        assert [lane.seconds, lane["step.gap.duration"]] == exactly([0, PAUSE])
    assert telemetry.count("pytorch.step.gap.duration") == 2


def test_evaluation_is_no_part_of_a_step_with_no_loader(record):
    recording = record()
    train([torch.ones(2, 4)] * 3, between=lambda model: evaluate_in_eval_mode(recording, model))
    telemetry = recording.finish()
    assert [lane.seconds for lane in telemetry.steps()] == exactly([0] * 3)
    assert telemetry.total("pytorch.step.items") == 0


def test_accumulation_across_epochs_keeps_its_samples_and_leaves_out_evaluation(record):
    recording, model, passes = record(), nn.Linear(4, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for batch in loader(12):
            model(batch).sum().backward()
            if (passes := passes + 1) % 2 == 0:
                optimizer.step()
        evaluate_under_no_grad(recording, model)
    telemetry = recording.finish()
    assert telemetry.step_values("step.items.samples") == [8, 8, 8]
    assert len(telemetry.named("data", step=1)) == 2
    assert telemetry.total("pytorch.step.duration") == exactly(0)


def test_throughput_is_over_the_step_with_its_own_data_wait(record):
    def slow(samples):
        recording.spend(PAUSE if len(samples) == 2 else 0.1)
        return torch.stack(samples)

    recording = record()
    train(DataLoader(torch.ones(10, 4), 4, collate_fn=slow))
    telemetry = recording.finish()
    assert telemetry.steps()[-1].seconds == exactly(PAUSE)
    assert telemetry.total("pytorch.step.throughput") == pytest.approx(2 / PAUSE, rel=1e-3)
    rate = telemetry.total("pytorch.epoch.throughput", item="samples")
    assert rate == telemetry.one("epoch")["epoch.throughput.samples"]
    assert rate == pytest.approx(10 / (0.2 + PAUSE), rel=1e-3)


def test_a_step_has_its_garbage_collection_and_memory(record):
    recording = record()

    class Garbage:
        def __del__(self):
            recording.spend(PAUSE)

    with torch_otel.step():
        recording.spend(0.1)
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        gc.collect()
    telemetry = recording.finish()
    (lane,) = telemetry.steps()
    assert [lane["step.gc.duration"], lane.seconds] == exactly([PAUSE, PAUSE + 0.1])
    assert lane["memory.usage.process"] > 50e6
    assert telemetry.total("pytorch.memory.usage", kind="process") > 50e6


def test_a_slow_step_alone_is_traced_and_put_down_to_its_number(record):
    recording = record(trace_first=0, trace_every=0)
    for number in range(9):
        with torch_otel.step():
            recording.spend(0.3 if number == 5 else 0.01)
    (lane,) = recording.finish().steps()
    assert (lane["step.number"], lane.parent, lane.seconds) == (5, None, exactly(0.3))


def test_a_checkpoints_time_is_in_the_metric(record, tmp_path):
    class Slow:
        def __reduce__(self):
            recording.spend(PAUSE)
            return int, ()

    recording = record()
    recording.spend(2)
    train(loader(), between=lambda model: torch.save(Slow(), tmp_path / "model"))
    telemetry = recording.finish()
    assert telemetry.total("pytorch.training.time", activity="checkpoint") >= 2 * PAUSE
    assert [span.seconds for span in telemetry.named("checkpoint.save")] == exactly([PAUSE] * 3)
    assert telemetry.total("pytorch.training.time", activity="setup") > 0


def test_an_asynchronous_save_blocks_only_while_it_copies_and_is_waited_for(
    record, lone_world, tmp_path
):
    class SlowWriter(dcp.FileSystemWriter):
        def finish(self, *args, **kwargs):
            # One call is this save, one began it, and the third is the job's wait for it.
            eventually(lambda: counter.read().calls == calls_before + 3)
            recording.spend(0.3)
            return super().finish(*args, **kwargs)

    recording, counter = record(), torch_otel.wait_counter("checkpoint.save")
    lone_world()
    train(torch.ones(2, 1, 4))
    calls_before = counter.read().calls
    dcp.async_save({"weights": torch.ones(4)}, storage_writer=SlowWriter(tmp_path)).result()
    listed = map(json.loads, recording.finish().one("rank.exit")["run.interruptions"])
    by_api = {each["api"].removeprefix("torch.distributed.checkpoint."): each for each in listed}
    assert {api: each["background"] for api, each in by_api.items()} == {
        "async_save": False,
        "async_save.result": False,
        "save": True,
    }
    assert [by_api[api]["seconds"] for api in ("async_save", "save")] == exactly([0, 0.3])
    assert by_api["async_save"]["place"]["code"].startswith("dcp.async_save(")


def test_memory_is_read_as_the_steps_go_by(record):
    recording = record()
    for _ in range(3):
        recording.spend(1)
        with torch_otel.step():
            pass
        recording.flush()
    noted = [span for span in recording.finish().spans if span.get("run.memory.step")]
    last = max(noted, key=lambda span: len(span["run.memory.step"]))
    assert last["run.memory.step"] == [1, 2, 3]
    assert min(last["run.memory.process"]) > 0


def test_metrics_can_be_collected_at_the_moment_that_a_rank_wakes(record, monkeypatch):
    follow, collected = Meters.follow, []

    def follow_and_collect(self, points):
        follow(self, points)
        collected.append(list(points()))

    monkeypatch.setattr(Meters, "follow", follow_and_collect)
    recording = record()
    with torch_otel.step():
        pass
    assert recording.finish().total("torch_otel.errors") == 0
    assert len(collected) == 1
