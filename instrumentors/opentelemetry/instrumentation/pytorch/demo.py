"""The job behind `torch-otel demo`: plain DDP, with a slow data loader on rank 1."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

STEPS, BATCH, WIDTH = 30, 256, 512


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)

    def read_from_storage(samples: list[Any]) -> Any:
        time.sleep(0.07 if rank == 1 else 0.01)
        return default_collate(samples)

    inputs = torch.randn(STEPS * BATCH, WIDTH)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :1]), BATCH, collate_fn=read_from_storage)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    network = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))
    model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=2)
    optimizer = torch.optim.Adam(model.parameters())

    for step, (features, target) in enumerate(loader, start=1):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target)
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 5 == 0:
            print(f"step {step}/{STEPS}  loss {loss.item():.3f}", flush=True)

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
