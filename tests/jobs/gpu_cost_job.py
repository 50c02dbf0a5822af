"""Jobs for benchmarks/gpu.py. It knows nothing of us: gpu_cost_job.py CASE BACKEND"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from gpu_tools import calibrate, compute, counters, tell_counters

case, backend = sys.argv[1:]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
calibrate()
dist.init_process_group(backend)
tensor, side = (
    torch.empty(10_000_000 if case == "overlap" else 1, device="cuda"),
    torch.cuda.Stream(),
)
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.empty(1, device="cuda"))], lr=0.1)


def overlap():
    """On the simulator, 40 ms of communication hide behind 50 ms of compute."""
    work = dist.all_reduce(tensor, async_op=True)
    compute(0.05)
    work.wait()


def side_stream():
    with torch.cuda.stream(side):
        dist.all_reduce(tensor)
    torch.cuda.current_stream().wait_stream(side)


def python_cpu():
    """Of the job's thread and ours. The simulator's own threads are the GPU, and no cost of ours."""
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate())
    return sum(map(time.clock_gettime, clocks))


call = {
    "overlap": overlap,
    "synchronous": lambda: dist.all_reduce(tensor),
    "asynchronous": lambda: dist.all_reduce(tensor, async_op=True).wait(),
    "side_stream": side_stream,
}[case]
WARM_UP, STEPS = 3, 22
for step in range(WARM_UP + STEPS):
    if step == WARM_UP:
        torch.cuda.synchronize()
        began, cpu, before = time.perf_counter(), python_cpu(), counters()
    for _ in range(1 if case == "overlap" else 1000):
        call()
    optimizer.step()
    if case != "overlap":
        torch.cuda.synchronize()
torch.cuda.synchronize()
events = counters().get("events_recorded", 0) - before.get("events_recorded", 0)
tell_counters(
    seconds=(time.perf_counter() - began) / STEPS,
    cpu_a_step=(python_cpu() - cpu) / STEPS,
    events_a_step=events / STEPS,
)
dist.destroy_process_group()
