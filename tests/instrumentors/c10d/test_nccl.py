"""Real NCCL, on one GPU."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

import torch_otel
from tests.support.launching import eventually

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
CYCLES = 200_000_000  # about 0.1 s


@pytest.fixture
def nccl(record, tap):
    def start(**settings):
        recording = record(tap=tap, **settings)
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
        dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        return recording

    yield start
    dist.destroy_process_group()


@pytest.mark.parametrize("async_op", [False, True])
def test_collectives_are_timed_on_the_device_and_exclude_earlier_compute(nccl, async_op):
    recording, tensor = nccl(), torch.ones(2**20, device="cuda")
    with torch_otel.step():
        torch.cuda._sleep(CYCLES)
        work = dist.all_gather_into_tensor(torch.empty_like(tensor), tensor, async_op=async_op)
        if async_op:
            work.wait()
    torch.cuda.synchronize()
    telemetry = recording.finish()
    call = telemetry.one("all_gather")
    assert (call["timing"], call["size"]) == ("device", 4 * 2**20)
    assert 0 < call.seconds < telemetry.steps()[0].seconds / 2


def test_ddp_phases_are_timed_with_no_synchronization(nccl):
    recording = nccl()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    model.module.register_forward_hook(lambda *args: torch.cuda._sleep(CYCLES))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(2, 8, device="cuda")
    for _ in range(14):  # DDP itself waits for its timers in its first ten iterations
        model(batch).sum().backward()
        optimizer.step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    telemetry = recording.finish()
    assert telemetry.one("forward", step=13).seconds > 0.03
    assert telemetry.one("all_reduce", step=13)["origin"] == "ddp"
    assert telemetry.steps()[13]["memory.usage.device_peak"] > 0


def test_graph_capture_works_with_timings_pending(nccl):
    recording, tensor, graph = nccl(), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor.mul_(2))
    graph.replay()
    assert tensor.tolist() == [2] * 4
    assert recording.finish().collectives()[-1]["timing"] == "launch"


def test_a_stall_shows_what_the_device_has_not_completed(nccl):
    recording = nccl(stall_timeout=1)
    torch.cuda._sleep(50 * CYCLES)
    dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    (stall, *_) = eventually(lambda: recording.exported().named("stall"))
    (group,) = map(json.loads, stall["stall.groups"])
    assert (group["issued"], group["completed"]) == (2, 1)


def test_a_cpu_job_gets_no_device_context(job):
    code = (
        "import torch, torch_otel; torch_otel.instrument()\n"
        "with torch_otel.step(): pass\n"
        "torch_otel.flush(); assert not torch.cuda.is_initialized()"
    )
    job.start(sys.executable, "-c", code, CUDA_VISIBLE_DEVICES="0").wait()
    assert job.telemetry.named("step")
