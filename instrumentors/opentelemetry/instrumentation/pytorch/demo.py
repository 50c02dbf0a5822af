"""The jobs behind `torch-otel demo`. Each runs on two ranks, and has one known problem."""

from __future__ import annotations

import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

STEPS, BATCH, WIDTH = 30, 256, 512
HANG_TIMEOUT = timedelta(seconds=10)


def loader(seconds: float, steps: int = STEPS) -> Any:
    def read_from_storage(samples: list[Any]) -> Any:
        time.sleep(seconds)
        return default_collate(samples)

    inputs = torch.randn(steps * BATCH, WIDTH)
    return DataLoader(TensorDataset(inputs, inputs), BATCH, collate_fn=read_from_storage)


def network(layers: int) -> Any:
    hidden = [layer for _ in range(layers - 1) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, WIDTH))


def log(step: int) -> None:
    if dist.get_rank() == 0 and step % 5 == 0:
        print(f"step {step}/{STEPS}", flush=True)


def train(batches: Any, group: Any = None) -> None:
    model = nn.parallel.DistributedDataParallel(network(4), bucket_cap_mb=2, process_group=group)
    optimizer = torch.optim.Adam(model.parameters())
    for step, (features, target) in enumerate(batches, start=1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), target).backward()
        optimizer.step()
        log(step)


def hang(rank: int) -> None:
    group = dist.new_group(timeout=HANG_TIMEOUT)
    try:
        train(loader(0, STEPS - rank), group)
        dist.barrier(group)
    except RuntimeError:
        print(f"Rank {rank} gave up waiting.", flush=True)


def pipeline(rank: int) -> None:
    from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS

    model = network(2)
    # It stands in for a large stage, and takes as long on a busy machine as on an idle one.
    model.register_forward_pre_hook(lambda _, inputs: time.sleep(0.1 * len(inputs[0]) / BATCH))
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    # On torch 2.8, ScheduleGPipe refuses fewer microbatches than stages.
    schedule = ScheduleLoopedBFS([stage], n_microbatches=1, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (features, target) in enumerate(loader(0), start=1):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(features)
        else:
            schedule.step(target=target)
        optimizer.step()
        log(step)


def main(case: str = "straggler") -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    if case == "hang":
        hang(rank)
        return
    if case == "pipeline":
        pipeline(rank)
    else:
        train(loader(0.07 if rank == 1 or case == "input-bound" else 0.01))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
