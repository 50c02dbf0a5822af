"""A healthy job with 20 ms steps that sleep or multiply: noisy_job.py sleep|matmul STEPS."""

import sys
import time

import torch
import torch.distributed as dist

work, steps = sys.argv[1], int(sys.argv[2])


class Model(torch.nn.Linear):
    def forward(self, batch):
        if work == "sleep":
            time.sleep(0.02)
        else:
            for _ in range(12):
                square @ square
        return super().forward(batch)


square = torch.ones(400, 400)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for batch in torch.utils.data.DataLoader(torch.ones(steps, 8)):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
dist.destroy_process_group()
