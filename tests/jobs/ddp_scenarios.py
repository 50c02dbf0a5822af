"""DDP's features and FSDP2, on two ranks. Each scenario returns its weights."""

import contextlib
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from scenarios import run_all, tell
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import torch_otel


class Net(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(8, 300), nn.Linear(300, 300)
        self.spare = nn.Linear(5, 5, bias=False) if spare else None
        self.delay = 0

    def forward(self, x):
        time.sleep(self.delay)
        return self.last(self.first(x))


class Subclass(DistributedDataParallel):
    def __init__(self, module):
        super().__init__(module, bucket_cap_mb=0.005)


def train(model, rank, steps=4, optimizer=None, before=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.001)
    for step, batch in enumerate(DataLoader(torch.full((steps * 2, 8), rank + 1.0), 2)):
        before(step)
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return [getattr(p, "_local_tensor", p).sum().item() for p in model.parameters()]


def statistics(rank):
    model = Subclass(Net())
    result = train(
        model, rank, 5, before=lambda step: setattr(model.module, "delay", 0.3 * (step == 2))
    )
    tell("logging_data", torch_otel.ddp_logging_data(model)._asdict())
    return result


def no_sync(rank):
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for index, batch in enumerate(DataLoader(torch.full((16, 8), rank + 1.0), 2)):
        with contextlib.nullcontext() if index % 2 else model.no_sync():
            model(batch).mean().backward()
        if index % 2:
            optimizer.step()
    return weights(model)


def static_graph(rank):
    return train(DistributedDataParallel(Net(), static_graph=True), rank)


def unused(rank):
    return train(DistributedDataParallel(Net(spare=True), find_unused_parameters=True), rank)


def join(rank):
    model = DistributedDataParallel(Net())
    with model.join():
        train(model, rank, steps=1 + 2 * rank)
    return train(model, rank, steps=1)


def comm_hook(rank):
    model = DistributedDataParallel(Net())
    model.register_comm_hook(None, allreduce_hook)
    return train(model, rank)


def zero(rank):
    model = DistributedDataParallel(Net())
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.001)
    return train(model, rank, optimizer=sharded)


def scaler(rank):
    model, scaling = Net(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(4):
        optimizer.zero_grad()
        overflow = float("inf") if (rank, step) == (1, 1) else 1
        scaling.scale(model(torch.ones(2, 8)).mean() * overflow).backward()
        scaling.step(optimizer)
        scaling.update()
    return weights(model)


def fsdp(rank):
    model, mesh = Net(), init_device_mesh("cpu", (2,), mesh_dim_names=("shard",))
    for module in (model.first, model):
        fully_shard(module, mesh=mesh)
    return train(model, rank)


def different_shapes(rank):
    group = dist.new_group(timeout=timedelta(seconds=3))  # only rank 1 notices
    try:
        DistributedDataParallel(nn.Linear(4, 2 + rank), process_group=group)
    except RuntimeError as error:
        return str(error)[:60] if rank else None


if __name__ == "__main__":
    every = [statistics, no_sync, static_graph, unused, join, comm_hook, zero, scaler, fsdp]
    run_all([*every, different_shapes], also_bare=every)
