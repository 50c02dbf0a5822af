"""100,000 short steps on Gloo. Prints resident memory at steps 10,000 and 100,000, and the time."""

import time

import torch
import torch.distributed as dist

import torch_otel
from torch_otel.capture import memory

torch_otel.instrument()
dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
loader = torch.utils.data.DataLoader(torch.ones(1000, 4))
for epoch in range(1, 101):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
    if epoch in (10, 100):
        print(memory.read().usage["process"])
dist.destroy_process_group()
print(time.time())
