"""A loop of short steps: long_job.py LOOP STEPS

For each tenth it prints resident memory, the CPU that a step took, and the CPU of a fixed piece of
work, which shows how the machine's own speed drifted. The last line is the time at which it ended.
"""

import sys
import time

import torch
import torch.distributed as dist

import torch_otel
from torch_otel.capture.system import memory

loop, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if loop == "gpu" else "cpu"
torch_otel.instrument()
backend = "nccl" if loop == "gpu" else "gloo"
dist.init_process_group(backend, rank=0, world_size=1, store=dist.HashStore())
model = torch.nn.Linear(4, 1, bias=False, device=device)
if loop == "normal":
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0) if loop in ("normal", "gpu") else None
loader = torch.utils.data.DataLoader(torch.ones(1000, 4), batch_size=None)
total = torch.zeros(1, device=device)
torch.set_grad_enabled(loop != "evaluation")


def epoch():
    for batch in loader:
        loss = model(batch.to(device))
        if loop != "evaluation":
            loss.backward()
        if loop != "normal":
            dist.all_reduce(total)
        if optimizer:
            optimizer.step()


def cpu_of(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def fixed_work():
    start = time.thread_time()
    sorted(map(str, range(50_000)))
    return time.thread_time() - start


for _ in range(10):
    epochs, references = zip(
        *((cpu_of(epoch), fixed_work()) for _ in range(steps // 10_000)), strict=True
    )
    print(memory.read().usage["process"], sum(epochs) * 10 / steps, sum(references), flush=True)
dist.destroy_process_group()
print(time.time())
