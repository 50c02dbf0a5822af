"""A rank of FSDP2 with 768 collectives a step: deep_fsdp.py KIND STORE DEVICE

It takes a step for each line in, and then answers with the CPU that the process has used.
"""

import contextlib
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torch_otel

LAYERS, MICROBATCHES = 32, 8
kind, store, device = sys.argv[1:]
rank = int(os.environ["RANK"])
if kind == "instrumented":
    torch_otel.instrument(trace_first=0)  # as it is after its first 20 steps
if device == "cuda":
    torch.cuda.set_device(rank)
dist.init_process_group("nccl" if device == "cuda" else "gloo", store, rank=rank, world_size=2)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, device=device) for _ in range(LAYERS)))
mesh = init_device_mesh(device, (2,))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)


@contextlib.contextmanager
def profiled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)


for _ in sys.stdin:
    with profiled() if kind == "profiled" else contextlib.nullcontext():
        for batch in torch.utils.data.DataLoader(torch.ones(MICROBATCHES, 8)):
            model(batch.to(device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(time.process_time(), flush=True)
dist.destroy_process_group()
