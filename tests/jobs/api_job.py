"""Calls instrument() itself, under mp.spawn or alone: python api_job.py HOW"""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from scenarios import tell
from torch.distributed import init_process_group

import torch_otel


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def worker(rank, port, late=False, killed=None):
    init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    if late:
        torch_otel.instrument()
    train(model)
    if rank == killed:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def failing(rank):
    train(torch.nn.Linear(2, 1))
    raise ValueError("planted")


if __name__ == "__main__":
    how = sys.argv[1]
    if how == "late":
        mp.start_processes(worker, (sys.argv[2], True), nprocs=2, start_method="fork")
        sys.exit()
    torch_otel.instrument()
    torch_otel.instrument()
    tell("threads", threading.active_count())
    if how == "alone":
        train(torch.nn.Linear(2, 1))
    elif how == "killed":
        mp.spawn(worker, (sys.argv[2], False, 1), nprocs=2)
    elif how == "failing":
        mp.start_processes(failing, start_method="fork")
    else:
        mp.start_processes(worker, (sys.argv[2],), nprocs=2, start_method=how)
