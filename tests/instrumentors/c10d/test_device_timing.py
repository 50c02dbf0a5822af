"""The real tap and loop, with a fake device standing in for the GPU and its backend."""

import json
import threading
import time

import pytest
import torch
import torch.distributed as dist
from opentelemetry.instrumentation.pytorch.c10d import calls, flight_recorder, groups
from torch.utils.data import DataLoader

from tests.support.fake_device import FakeDevice
from tests.support.launching import eventually
from torch_otel import device as device_module

FORWARD, BACKWARD, COLLECTIVE = 2.0, 3.0, 0.5


@pytest.fixture
def on_device(record, lone_world, monkeypatch, tap):
    fake = FakeDevice()
    launched = calls.Tracker.launched

    def enqueue_too(self, call, work, synchronous):
        work.wait()  # a device backend's future is complete at once
        fake.enqueue(COLLECTIVE)
        launched(self, call, work, synchronous)

    monkeypatch.setattr(groups, "_DEVICE_BACKENDS", ("gloo",))
    monkeypatch.setattr(calls.Tracker, "_runs_on_device", lambda *args: True)
    monkeypatch.setattr(calls.Tracker, "launched", enqueue_too)
    monkeypatch.setattr(flight_recorder, "backlog_reader", lambda group: lambda: fake.backlog)
    fake.backlog = 0

    def start(**settings):
        lone_world()
        recording = record(tap=tap, **settings)
        recording.recorder.device.device = fake
        return recording, fake

    return start


def train(fake, steps, each=lambda: None, async_op=False):
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: fake.enqueue(BACKWARD))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for batch in DataLoader(torch.ones(steps)):
        fake.enqueue(FORWARD)
        (weight * batch).backward()
        dist.all_reduce(torch.ones(4), async_op=async_op)
        optimizer.step()
        each()


@pytest.mark.parametrize("async_op", [False, True])
def test_a_device_that_completes_late_gives_its_own_durations(on_device, async_op):
    recording, fake = on_device()
    train(fake, 3, async_op=async_op)
    fake.catch_up()
    telemetry = recording.finish()
    for name, seconds in (("forward", FORWARD), ("backward", BACKWARD), ("all_reduce", COLLECTIVE)):
        assert [span.seconds for span in telemetry.named(name)] == pytest.approx([seconds] * 3)
    assert {call["timing"] for call in telemetry.collectives()} == {"device"}
    assert telemetry.total("pytorch.step.duration") == pytest.approx(3 * 5.5)
    assert telemetry.total("pytorch.collective.duration") == pytest.approx(3 * COLLECTIVE)
    assert telemetry.steps()[1]["step.communication.exposed.duration"] == pytest.approx(
        0 if async_op else COLLECTIVE, abs=0.1
    )
    assert telemetry.steps()[1]["memory.usage.device_peak"] == 7
    assert fake.threads == {threading.current_thread()}


def test_unfinished_device_work_is_not_data_wait(on_device):
    recording, fake = on_device()

    def copy_that_waits_for_the_device(samples):
        time.sleep(0.1)
        fake.catch_up()
        return torch.stack(samples)

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for batch in DataLoader(torch.ones(3), collate_fn=copy_that_waits_for_the_device):
        (weight * batch).backward()
        fake.enqueue(0.1)
        optimizer.step()
    fake.catch_up()
    assert recording.finish().total("pytorch.step.phase.duration", phase="data") == pytest.approx(0)


def test_a_device_that_never_completes_costs_a_bounded_pool(on_device, monkeypatch):
    monkeypatch.setattr(device_module, "MOST_EVENTS", 64)
    recording, fake = on_device()
    train(fake, 40)
    telemetry = recording.finish()
    assert fake.events == 64
    assert len(telemetry.named("step")) == 20
    assert {(call["timing"], call.get("bus_bandwidth")) for call in telemetry.collectives()} == {
        ("launch", None)
    }
    assert (
        telemetry.total("pytorch.collective.calls"),
        telemetry.count("pytorch.collective.duration"),
    ) == (40, 0)
    assert telemetry.total("torch_otel.dropped", kind="device_timings") > 0


def test_events_are_reused_and_collectives_are_timed_every_nth_step(on_device):
    recording, fake = on_device(trace_first=0, trace_every=0, device_timing_every=10)
    train(fake, 300, each=fake.catch_up)
    telemetry = recording.finish()
    assert fake.events < 30
    assert telemetry.count("pytorch.collective.duration") == 30
    assert telemetry.total("pytorch.step.phase.duration", phase="backward") == pytest.approx(
        300 * BACKWARD
    )


@pytest.mark.parametrize(("state", "value"), [("is_capturing", True), ("has_context", False)])
def test_the_device_is_left_alone_in_capture_and_with_no_context(on_device, state, value):
    recording, fake = on_device()
    train(fake, 1)
    setattr(fake, state, value)
    fake.catch_up()
    before = fake.calls
    train(fake, 2)
    assert recording.finish().total("pytorch.collective.calls") == 3
    assert fake.calls == before


def test_zero_turns_device_timing_off(on_device):
    recording, fake = on_device(device_timing_every=0)
    train(fake, 2, each=fake.catch_up)
    assert {call["timing"] for call in recording.finish().collectives()} == {"launch"}
    assert fake.events == 0


def test_a_stall_takes_what_completed_from_the_backend(on_device):
    recording, fake = on_device(stall_timeout=0.5)
    train(fake, 3)
    fake.backlog, before = 2, fake.calls
    stall = eventually(lambda: recording.exported().named("stall"))[0]
    (group,) = map(json.loads, stall["stall.groups"])
    assert (group["issued"], group["completed"]) == (3, 1)
    assert [json.loads(call)["sequence"] for call in stall["stall.in_flight"]] == [2, 3]
    assert fake.calls == before


def test_the_flight_recorders_real_format_is_read(lone_world):
    """Gloo writes to the same recorder, in the format that NCCL's dump has."""
    lone_world()
    for _ in range(4):
        dist.all_reduce(torch.ones(1))
    dump = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
    if not dump.get("pg_status"):
        pytest.skip("the flight recorder is off by default in this version")
    uid = max(map(int, dump["pg_status"]))
    status = dump["pg_status"][str(uid)]
    enqueued = int(status["last_enqueued_collective"])  # Gloo counts from 0 in 2.16, else from 1
    assert enqueued in (3, 4)
    for completed, backlog in ((enqueued, 0), (enqueued - 2, 2), (-1, enqueued)):
        status["last_completed_collective"] = str(completed)
        assert flight_recorder.from_status(dump, uid) == backlog
    assert flight_recorder.from_status(dump, uid + 1) is None
    dump["entries"] = [{**dump["entries"][-1], "retired": retired} for retired in (True, False)]
    assert flight_recorder.from_entries(dump, dump["entries"][0]["process_group"][0]) == 1
