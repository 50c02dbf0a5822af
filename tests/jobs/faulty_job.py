"""A DDP job with steps of a set length, and more faults than ddp_job.py. It knows nothing of us."""

import argparse
import gc
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

SLOW = ["data", "forward", "backward", "optimizer", "gc", "other"]
STOPPING = ["hang", "chain", "mismatch", "dtype", "size", "raise", "kill", "exit", "pause"]


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", choices=["none", *SLOW, *STOPPING], default="none")
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--at", type=int, default=5, help="the step of a fault that stops the job")
    parser.add_argument("--since", type=int, default=0, help="the first step of one that slows it")
    parser.add_argument("--delay", type=float, default=0.08)
    parser.add_argument("--work", type=float, default=0.0, help="seconds that every step takes")
    parser.add_argument("--timeout", type=float, default=1800)
    parser.add_argument("--pairs", action="store_true", help="two groups, the second one slower")
    return parser.parse_args()


class Slow(torch.optim.SGD):
    def step(self):
        spend("optimizer")
        return super().step()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 64), nn.Linear(64, 1)

    def forward(self, x):
        spend("forward")
        hidden = self.first(x).relu()
        hidden.register_hook(lambda _: spend("backward"))
        return self.last(hidden)


def spend(place):
    share = {"data": 0.1, "forward": 0.3, "backward": 0.5, "optimizer": 0.1}.get(place, 0)
    late = fault == place and step >= args.since
    time.sleep(work * share + args.delay * late)


def collate(samples):
    spend("data")
    return torch.stack(samples)


def collect_garbage():
    deadline = time.perf_counter() + args.delay
    while time.perf_counter() < deadline:
        gc.collect()


def stop():
    if fault in ("hang", "chain"):
        time.sleep(3600)
    elif fault == "pause":
        time.sleep(args.delay)
    elif fault == "mismatch":
        dist.broadcast(torch.ones(7), src=0)
    elif fault == "raise":
        raise ValueError("planted failure")
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "exit":
        sys.exit(3)


args = parse()
dist.init_process_group("gloo")
rank, step = dist.get_rank(), 0
fault, work = args.fault if rank == args.rank else "none", args.work
timeout = timedelta(seconds=args.timeout)
links = [[r, r + 1] for r in range(dist.get_world_size() - 1)] if args.fault == "chain" else []
links = [dist.new_group(pair) for pair in links]
group = dist.new_group(timeout=timeout) if args.timeout < 1800 else None
if args.pairs:
    group, work = dist.new_subgroups(2)[0], work * (1 + rank // 2)
optimizer = Slow((net := Net()).parameters(), lr=0.01)
dist.barrier()
model = nn.parallel.DistributedDataParallel(net, process_group=group)
if args.fault == "gc":
    gc.freeze()  # so that one collection is short, and the delay can be dosed
    ballast = [[] for _ in range(20_000)]

for batch in DataLoader([torch.ones(32)] * 8 * args.steps, 8, collate_fn=collate):
    if step == args.at:
        stop()
    for link in reversed(links):  # with the last rank stuck, each waits for the next
        if link != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(torch.ones(1), group=link)
    if args.fault == "dtype":
        odd = fault == "dtype" and step == args.at
        dist.all_reduce(torch.zeros(4, dtype=torch.int32 if odd else torch.float32))
    if args.fault == "size":  # too large a receiver: Gloo would abort one that is too small
        dist.broadcast(torch.zeros(8 if fault == "size" and step == args.at else 4), src=0)
    if fault == "gc" and step >= args.since:
        collect_garbage()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    spend("other")
    optimizer.step()
    step += 1  # noqa: SIM113  (the loader reads it before the loop has the batch)

dist.barrier()
dist.destroy_process_group()
