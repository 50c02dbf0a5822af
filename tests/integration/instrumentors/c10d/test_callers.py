from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torch_otel
from tests.support.launching import Job
from torch_otel.model.clock import SYSTEM_CLOCK

ROUTES = [
    *(("all_reduce", size, "other") for size in range(404, 429, 4)),
    ("all_gather", 432, "other"),
    ("all_reduce", 436, "ddp"),
    ("reduce_scatter", 440, "fsdp"),
    ("send", 444, "other"),
    ("recv", 444, "other"),
    ("all_to_all", 448, "other"),
]


@pytest.fixture(scope="module")
def every_caller(tap, tmp_path_factory):
    return Job(tmp_path_factory.mktemp(tap)).ranks("every_caller.py", tap=tap).wait().telemetry


@pytest.mark.parametrize(("operation", "size", "origin"), ROUTES)
def test_each_route_is_recorded_once_per_rank(every_caller, operation, size, origin):
    calls = every_caller.named(operation, size=size)
    assert sorted(call["rank"] for call in calls) == [0, 1]
    assert len({(call["group"], call["sequence"]) for call in calls}) == 1
    assert {call["origin"] for call in calls} == {origin}


def test_set_up_is_one_trace_with_the_versions(every_caller):
    every_caller.assert_whole()
    root = every_caller.one("setup")
    assert (root["version"], root["backend"]) == (torch.__version__, "gloo")
    joins = every_caller.named("init_process_group")
    assert [(span.trace, span["timeout"]) for span in joins] == [(root.trace, 1800)] * 2


def test_untraced_calls_are_counted(record, lone_world, tap):
    lone_world()
    recording = record(tap=tap, trace_first=0, trace_every=0)
    for _ in range(3):
        with torch_otel.step():
            dist.all_reduce(torch.ones(5))
    telemetry = recording.finish()
    assert telemetry.collectives() == []
    assert telemetry.total("pytorch.collective.io") == 60
    assert telemetry.count("pytorch.collective.duration") == 3


def test_a_new_world_reuses_no_group_and_sequence(record, lone_world, tap):
    recording = record(tap=tap)
    for _ in range(2):
        lone_world()
        dist.barrier()
        dist.destroy_process_group()
    assert [call["group"] for call in recording.finish().named("barrier")] == ["0", "0#2"]


def test_nothing_is_recorded_between_uninstrument_and_instrument(record, lone_world, tap):
    lone_world()
    sizes = []
    for size in (1, 2):
        recording = record(tap=tap)
        dist.all_reduce(torch.ones(size))
        recording.finish()
        dist.all_reduce(torch.ones(9))
        sizes += [call["size"] for call in recording.finish().collectives()]
    assert sizes == [4, 8]


def test_a_group_made_outside_torchs_registry_is_seen(record, tap):
    recording, store = record(tap=tap), dist.HashStore()
    group = dist.ProcessGroup(store, 0, 1)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    backend = dist.ProcessGroupGloo(store, 0, 1)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group.allreduce([torch.ones(2)]).wait()
    assert recording.finish().one("all_reduce")["size"] == 8


def test_a_python_subclass_of_work_does_not_recurse(record, tap):
    class Done(dist.Work):
        def __init__(self):
            super().__init__()

    record(tap=tap)
    with pytest.raises(RuntimeError, match="timed out"):
        Done().wait(timedelta(milliseconds=1))


def test_a_profiler_beside_us_sees_the_same_collectives(record, lone_world, tap):
    def profiled():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dist.all_reduce(torch.ones(3))
        return [event.name for event in profile.events()].count("gloo:all_reduce")

    lone_world()
    bare, recording = profiled(), record(tap=tap)
    assert profiled() == bare == 1
    assert len(recording.finish().collectives()) == 1


def test_a_dead_peer_gives_an_error_span_and_the_users_exception(job, tap):
    job.ranks("faulty_job.py", "--fault", "kill", tap=tap).wait(succeeds=False)
    (failed,) = (call for call in job.telemetry.collectives() if call.error)
    assert (failed.name, failed["rank"], failed["step.number"]) == ("all_reduce", 0, 5)
    assert job.telemetry.total("pytorch.collective.errors") == 1
    assert f"RuntimeError: {failed.error[:60]}" in job.output


def test_a_synchronous_call_whose_wait_never_came_hides_no_later_wait(record, lone_world, tap):
    class Slow(dist.Work):
        def __init__(self):
            super().__init__()

    lone_world()
    recording, options = record(tap=tap, clock=SYSTEM_CLOCK), dist.AllreduceOptions()
    options.asyncOp = False
    with torch_otel.step():
        kept = dist.group.WORLD.allreduce([torch.ones(1)], options)
        with pytest.raises(RuntimeError, match="timed out"):
            Slow().wait(timedelta(milliseconds=200))
    kept.wait()
    assert recording.finish().column("waiting")[0] >= 0.2
