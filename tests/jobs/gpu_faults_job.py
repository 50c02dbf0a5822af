"""GPU jobs that need a process to themselves. It knows nothing of us: gpu_faults_job.py CASE"""

import os
import sys
import time

import torch
import torch.distributed as dist
from gpu_tools import calibrate, compute, tell_counters
from torch import nn

case, rank = sys.argv[1], int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
if case != "no_set_device":
    torch.cuda.set_device(device)
    calibrate()
dist.init_process_group("nccl")


def on_gradient(gradient):
    compute(0.01 + 0.04 * (rank == 1 and case == "no_set_device"))
    if case == "stuck_in_backward" and (rank, step) == (1, 5):
        time.sleep(3600)  # on autograd's thread


def learn():
    hidden = model(batch)
    hidden.register_hook(on_gradient)
    hidden.sum().backward()
    optimizer.step()


network, batch = nn.Linear(4, 4).to(device), torch.ones(2, 4, device=device)
optimizer, step = torch.optim.SGD(network.parameters(), lr=0.1), 0
if case.startswith("graph"):
    model, graph = network, torch.cuda.CUDAGraph()
    dist.all_reduce(batch)
    with torch.cuda.graph(graph):
        learn()
        compute(3600 if (case, rank) == ("graph_stuck_inside", 1) else 0)
        dist.all_reduce(batch)
    learn = graph.replay
else:
    model = nn.parallel.DistributedDataParallel(network)

for step in range(14):
    if (case, rank, step) == ("graph_not_replayed", 1, 5):
        time.sleep(3600)
    learn()
    if case == "transfers_then_stuck":  # the two ranks make different numbers of each kind
        for _ in range(3):
            dist.send(batch, 0) if rank else dist.recv(batch, 1)
        compute(3600 * ((rank, step) == (1, 5)))
    batch.cpu()
tell_counters()
dist.destroy_process_group()
