"""The checks on a GPU: checked_gpu_job.py on|off

The simulator computes nothing, so the loss is a value that was copied to the device.
"""

import sys

import torch
import torch.distributed as dist
from gpu_tools import counters, held
from scenarios import tell

import torch_otel


class Given(torch.autograd.Function):
    @staticmethod
    def forward(context, output, loss):
        context.shape = output.shape
        return loss.view(())

    @staticmethod
    def backward(context, gradient):
        return gradient.new_empty(context.shape), None


torch_otel.instrument(checks=sys.argv[1])
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank % torch.cuda.device_count())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, device="cuda"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
losses = torch.tensor([0.5] * (16 - rank) + [float("nan")] * (6 + rank)).cuda()
batches = torch.randn(22, 4, 8, generator=torch.Generator().manual_seed(0)).cuda()


def train(steps):
    for step in steps:
        loss = Given.apply(model(batches[step]), losses[step])
        loss.backward()
        optimizer.step()


train(range(12))  # DDP itself waits for the device in its first ten
before = counters().get("host_waits")
with held():  # a check that waited for the device would never return
    train(range(12, 22))
    tell("host_waits", before and counters()["host_waits"] - before)
torch.cuda.synchronize()
dist.destroy_process_group()
